use super::{Checkpoint, Contents};
use crate::nn::weight::load::check_shape;
use crate::{Weight, safetensors::Safetensors};
use candle_core::{DType, Device, Result, Tensor};
use std::collections::BTreeSet;

/// The suffixes of the tensors that a quantised module stores in place of its `weight`, and of
/// those that go with them.
const CODES: [&str; 2] = ["qweight", "weight_packed"];
#[rustfmt::skip]
const COMPANIONS: [&str; 11] = [
    "qzeros", "scales", "g_idx", "weight_scale", "weight_scale_inv", "weight_shape", "weight_zero_point",
    "weight_g_idx", "input_scale", "input_scale_ub", "input_zero_point",
];

impl Safetensors {
    fn is_quantized(&self, module: &str) -> bool {
        CODES.iter().any(|codes| self.shape(&format!("{module}.{codes}")).is_some())
            || self.stored(&format!("{module}.weight")).is_some_and(|(_, dense)| !dense)
    }

    pub(crate) fn contents(&self) -> Contents {
        let mut contents = Contents::default();
        for name in self.names() {
            let Some(((bytes, dense), shape)) = self.stored(name).zip(self.shape(name)) else {
                continue;
            };
            match dense {
                true => contents.dense_elements += shape.iter().product::<usize>(),
                false => contents.packed_bytes += bytes,
            }
        }
        contents
    }
}

impl Checkpoint for Safetensors {
    fn tensor_names(&self) -> Vec<String> {
        let whole = |name: &str| match name.rsplit_once('.') {
            Some((module, part))
                if (CODES.contains(&part) || COMPANIONS.contains(&part))
                    && self.is_quantized(module) =>
            {
                format!("{module}.weight")
            }
            _ => name.into(),
        };
        let names = |name| self.stack_names(name).unwrap_or_else(|| vec![whole(name)]);
        Vec::from_iter(self.names().flat_map(names).collect::<BTreeSet<_>>())
    }

    /// gpt-oss's `gate_up_proj` in MXFP4 goes by the names `gate_proj` and `up_proj`.
    fn matrices(
        &mut self,
        name: &str,
        shape: [usize; 3],
        dtype: DType,
        device: &Device,
    ) -> Result<Weight> {
        self.stack(name, shape, dtype, device.into())
    }

    fn matrix(
        &mut self,
        name: &str,
        shape: [usize; 2],
        dtype: DType,
        device: &Device,
    ) -> Result<Weight> {
        let weight = self.weight(name, dtype, device)?;
        check_shape(name, &weight.shape(), &shape).map(|()| weight)
    }

    fn dense(
        &mut self,
        name: &str,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.tensor(name, dtype, device)?;
        check_shape(name, tensor.dims(), shape).map(|()| tensor)
    }
}
