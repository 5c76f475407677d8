//! A linear layer on any kind of weight, checked against f64.

use super::weights::{Kind, Stored};
use super::*;
use anyhow::Context;
use candle_fused::{Activation, GatedLinear, Linear, RmsNorm, Weight, reference};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain,
    Residual,
    Gated,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    /// If absent, a gate takes SiLU.
    pub activation: Option<Activation>,
    pub form: Form,
    pub normed: bool,
    pub tokens: usize,
    pub shape: [usize; 2],
    pub dtype: DType,
    pub view: View,
}

pub const FORMS: [Form; 3] = [Form::Plain, Form::Residual, Form::Gated];
pub const PLAIN: Case = Case {
    kind: Kind::Dense,
    activation: None,
    form: Form::Plain,
    normed: true,
    tokens: 1,
    shape: [75, 384],
    dtype: DType::BF16,
    view: View::Fresh,
};

fn sum_dtype(x: &Tensor) -> DType {
    if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

/// `x Wᵀ`, summed in at least f32 and rounded to `x`'s dtype.
pub fn product(x: &Tensor, weight: &Tensor) -> candle_core::Result<Tensor> {
    let wide = sum_dtype(x);
    let weight = weight.to_dtype(x.dtype())?.to_dtype(wide)?;
    x.to_dtype(wide)?.matmul(&weight.t()?)?.to_dtype(x.dtype())
}

impl Case {
    /// The inputs are x, the norm's weight, bias, residual, and the two weights if they are dense.
    pub fn fused(&self, x: &[Tensor], stored: &[Stored]) -> candle_core::Result<Vec<Tensor>> {
        let weight = |i: usize| match stored.get(i) {
            Some(stored) => stored.load(x[0].device()),
            None => Weight::dense(x[4 + i].clone()),
        };
        let norm = RmsNorm::new(x[1].clone(), 1e-5);
        let (mut linear, mut gated) = (
            Linear::new(weight(0)?, Some(x[2].clone())),
            GatedLinear::new(weight(0)?, weight(1)?)?,
        );
        if self.normed {
            (linear, gated) = (linear.with_norm(norm.clone()), gated.with_norm(norm));
        }
        if let Some(function) = self.activation {
            (linear, gated) = (linear.with_activation(function), gated.with_activation(function));
        }
        // A weight's first use waits for it, and later ones read it early.
        let run = |_| match self.form {
            Form::Plain => linear.forward(&x[0]),
            Form::Residual => linear.forward_residual(&x[0], &x[3]),
            Form::Gated => gated.forward(&x[0]),
        };
        (0..2).map(run).collect()
    }

    pub fn plain(
        &self,
        x: &[Tensor],
        weights: &[Tensor],
        device: &Device,
    ) -> candle_core::Result<Vec<Tensor>> {
        let input =
            if self.normed { reference::rms_norm(&x[0], &x[1], 1e-5)? } else { x[0].clone() };
        // On a GPU, the plain math in half precision is cuBLAS's, which may round partial sums.
        let product = |x: &Tensor, weight: &Tensor| match x.dtype() {
            DType::F16 | DType::BF16 if device.is_cuda() => {
                let weight = weight.to_dtype(x.dtype())?.to_device(device)?;
                x.to_device(device)?.matmul(&weight.t()?)?.to_device(CPU)
            }
            _ => product(x, weight),
        };
        let function = self.activation.or((self.form == Form::Gated).then_some(Activation::Silu));
        let gated = |gate: Tensor, up: Tensor| {
            let Some(function) = function.map(candle_nn::Activation::from) else { return Ok(gate) };
            let wide = sum_dtype(&gate);
            (function.forward(&gate.to_dtype(wide)?)? * up.to_dtype(wide)?)?.to_dtype(gate.dtype())
        };
        let activate = |y: Tensor| gated(y.clone(), y.ones_like()?);
        // The bias joins the sum before that is rounded.
        let biased = || {
            let (dtype, wide) = (input.dtype(), |x: &Tensor| x.to_dtype(sum_dtype(x)));
            let weight = wide(&weights[0].to_dtype(dtype)?)?;
            let sums = wide(&input)?.matmul(&weight.t()?)?.broadcast_add(&wide(&x[2])?)?;
            activate(sums.to_dtype(dtype)?)
        };
        let y = match self.form {
            Form::Plain => biased()?,
            Form::Residual => (biased()? + &x[3])?,
            // cuBLAS splits its sums by the shape, and a layer stacks only dense weights.
            Form::Gated if self.kind == Kind::Dense => {
                let both = product(&input, &Tensor::cat(weights, 0)?)?.chunk(2, 1)?;
                gated(both[0].clone(), both[1].clone())?
            }
            Form::Gated => gated(product(&input, &weights[0])?, product(&input, &weights[1])?)?,
        };
        Ok(vec![y; 2])
    }

    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        let (mut random, [rows, columns]) = (Random::new(self.tokens as u64), self.shape);
        let shapes: [&[usize]; 6] = [
            &[self.tokens, columns],
            &[columns],
            &[rows],
            &[self.tokens, rows],
            &self.shape,
            &self.shape,
        ];
        let deviation = |i| if i < 4 { 1. } else { (columns as f32).powf(-0.5) };
        shapes
            .into_iter()
            .enumerate()
            .map(|(i, shape)| random.tensor(shape, deviation(i), self.dtype))
            .collect()
    }

    pub fn check(&self, device: &Device) -> Result<()> {
        self.check_against(device, device)
    }

    pub fn check_against(&self, device: &Device, plain_device: &Device) -> Result<()> {
        let mut inputs = self.inputs()?;
        let (mut weights, mut stored) = (inputs[4..].to_vec(), Vec::new());
        if self.kind != Kind::Dense {
            inputs.truncate(4);
            stored = weights
                .iter()
                .zip(0..)
                .map(|(like, seed)| self.kind.store(like, seed))
                .collect::<Result<_>>()?;
            weights = stored.iter().map(|stored| stored.values.clone()).collect();
        }
        // Kernels round these kinds' scales, and then the weights that they make with them.
        let rounds_twice = matches!(self.kind, Kind::Gguf(_) | Kind::Checkpoint(_));
        compare_by(
            if rounds_twice { ensure_as_close } else { ensure_close },
            device,
            self.view,
            &inputs,
            |x| self.fused(x, &stored),
            |x| self.plain(x, &weights, plain_device),
        )
        .with_context(|| format!("{self:?}"))
    }
}
