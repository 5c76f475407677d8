//! Seeded weights and inputs, which are the same for every copy of a model.

use anyhow::Result;
use candle::quantized::{GgmlDType, QTensor, ggml_file::qtensor_from_ggml};
use candle::{DType, Device, Shape, Tensor};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::hash::{DefaultHasher, Hash, Hasher};

/// Runs a loaded model on its inputs.
pub type Run = Box<dyn FnMut() -> candle::Result<Tensor>>;
pub type Load = fn(&Setting) -> Result<Run>;

/// A larger tensor repeats this many numbers. It is a prime, so that rows differ.
const DISTINCT: usize = 100_003;

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    Published,
}

#[derive(Clone)]
pub struct Setting {
    pub size: Size,
    pub dtype: DType,
    pub device: Device,
}

fn normal(name: &str, shape: &Shape, device: &Device) -> candle::Result<Tensor> {
    let (mut hasher, count) = (DefaultHasher::new(), shape.elem_count());
    name.hash(&mut hasher);
    let numbers =
        StdRng::seed_from_u64(hasher.finish()).sample_iter::<f32, _>(rand_distr::StandardNormal);
    let few = Tensor::from_iter(numbers.take(count.min(DISTINCT)), device)?;
    few.broadcast_left(count.div_ceil(DISTINCT))?.flatten_all()?.narrow(0, 0, count)?.reshape(shape)
}

struct Seeded;

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle::Result<Tensor> {
        let (deviation, mean) = match *shape.dims() {
            [rows, _, ..] => (((shape.elem_count() / rows) as f64).powf(-0.5), 0.),
            _ => (0.1, f64::from(!name.ends_with("bias"))),
        };
        // T5 doesn't scale its scores, as its queries start out smaller.
        let deviation =
            if name.ends_with("Attention.q.weight") { deviation / 8. } else { deviation };
        normal(name, &shape, device)?.affine(deviation, mean)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle::Result<Tensor> {
        candle::bail!("{name} was asked for without a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

impl Setting {
    pub fn pick<T>(&self, small: T, published: T) -> T {
        if self.size == Size::Small { small } else { published }
    }

    pub fn weights(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Seeded), self.dtype, self.device.clone())
    }

    pub fn input(&self, shape: &[usize]) -> candle::Result<Tensor> {
        normal(&format!("{shape:?}"), &shape.into(), &self.device)?.to_dtype(self.dtype)
    }

    pub fn ids(&self, batch: usize, len: usize) -> candle::Result<Tensor> {
        Tensor::from_iter((0..batch * len).map(|at| (at * at % 97) as u32), &self.device)?
            .reshape((batch, len))
    }

    /// The last quarter of every other sequence is padding.
    pub fn padding_mask(&self, batch: usize, len: usize) -> candle::Result<Tensor> {
        let is_kept = |at: usize| u32::from(at % (2 * len) < 2 * len - len / 4);
        Tensor::from_iter((0..batch * len).map(is_kept), &self.device)?.reshape((batch, len))
    }
}

/// On the CPU. A vector stays in f32, and a matrix in Q4_K repeats 61 rows.
pub fn quantized(name: &str, shape: &[usize]) -> candle::Result<QTensor> {
    let draw =
        |shape: &[usize]| Seeded.get(shape.into(), name, Init::Const(0.), DType::F32, &Device::Cpu);
    let &[rows, columns] = shape else { return QTensor::quantize(&draw(shape)?, GgmlDType::F32) };
    let few = QTensor::quantize(&draw(&[61, columns])?, GgmlDType::Q4K)?;
    let bytes = &few.data()?.repeat(rows.div_ceil(61))[..few.storage_size_in_bytes() / 61 * rows];
    qtensor_from_ggml(GgmlDType::Q4K, bytes, shape.into(), &Device::Cpu)
}

/// The difference's root mean square, as a share of `want`'s. It is NaN if either has one.
pub fn relative_error(got: &Tensor, want: &Tensor) -> candle::Result<f64> {
    let wide = |x: &Tensor| x.to_dtype(DType::F32)?.to_dtype(DType::F64);
    let size = |x: Tensor| x.sqr()?.sum_all()?.to_scalar::<f64>();
    Ok((size((wide(got)? - wide(want)?)?)? / size(wide(want)?)?).sqrt())
}
