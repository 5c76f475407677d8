//! A mixture of experts, as a layer.

use super::by_expert;
use crate::Activation;
use crate::kernel::abi::experts::{MAX_CHOICES, MAX_EXPERTS};
use crate::kernel::call::Check;
use crate::kernel::call::experts::{Bank, Choices, ExpertMatrices, ExpertsCall, Gating};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::router::{RouteCall, Router, Routing};
use crate::nn::linear::product::{check_weight, normed, reshaped};
use crate::nn::linear::{GatedLinear, Linear};
use crate::nn::weight::Weight;
use candle_core::{Module, Result, Tensor};
use tracing::trace_span;

const CHECK: Check = Check("Experts");

/// A feed-forward block in which each token passes through a few of many experts. Expert `e` computes
/// `(silu(x Gₑᵀ) * (x Uₑᵀ)) Dₑᵀ`, and a token gets the weighted sum of those that it chose.
///
/// Only the chosen experts are read. On CUDA nothing waits for the device, so it can be captured.
#[derive(Clone, Debug)]
pub struct Experts {
    bank: Bank,
    norm: Option<RmsNorm>,
    router: Option<(Linear, Router)>,
    shared: Option<Shared>,
}

#[derive(Clone, Debug)]
struct Shared {
    gate_up: GatedLinear,
    down: Linear,
    gate: Option<Linear>,
}

impl Experts {
    /// Each weight has the matrices of all `count` experts, one below the other: a `[count, rows, columns]`
    /// tensor flattened, or a [`Weight::stack`]. There may be up to 512, of any one kind in each weight.
    pub fn new(count: usize, gate: Weight, up: Weight, down: Weight) -> Result<Self> {
        let fits = (1..=MAX_EXPERTS as usize).contains(&count);
        CHECK.that(fits, "the number of experts", count, format_args!("1 to {MAX_EXPERTS}"))?;
        let of =
            |name, weight: Weight| ExpertMatrices::new(CHECK, name, &weight.checked()?.0, count);
        let matrices = [of("gate", gate)?, of("up", up)?, of("down", down)?];
        let [[width, hidden], up, down] =
            matrices.each_ref().map(|of| [of.all.rows, of.all.columns]);
        for (name, got, wanted) in
            [("an expert's up", up, [width, hidden]), ("an expert's down", down, [hidden, width])]
        {
            CHECK.that(
                got == wanted,
                name,
                got,
                format_args!("{wanted:?}, to go with its gate"),
            )?;
        }
        let (gating, alike) =
            (Gating::Plain(Activation::Silu.function()), matrices[0].is_like(&matrices[1]));
        Ok(Self {
            bank: Bank { matrices, biases: None, gating, alike },
            norm: None,
            router: None,
            shared: None,
        })
    }

    /// Chooses by `router`, from the logits that a layer makes of the input.
    #[must_use]
    pub fn with_router(self, logits: Linear, router: Router) -> Self {
        Self { router: Some((logits, router)), ..self }
    }

    /// Normalises the input first, for the router and the shared expert too. For a few tokens,
    /// that takes no launch of its own.
    #[must_use]
    pub fn with_norm(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// Takes this function of the gate, and not SiLU. With one that has no kernel, the choices are read on the
    /// host, so the layer can't be captured.
    #[must_use]
    pub fn with_activation(mut self, activation: Activation) -> Self {
        self.bank.gating = Gating::Plain(activation.function());
        self
    }

    /// Takes `gate * sigmoid(alpha * gate) * (up + 1)`, with the gate at most `limit` and up within
    /// ±`limit`. gpt-oss has 1.702 and 7.
    #[must_use]
    pub fn with_clamped_swiglu(mut self, alpha: f32, limit: f32) -> Self {
        self.bank.gating = Gating::Clamped { alpha, limit };
        self
    }

    /// Adds a bias to each product. Each is `[count, rows]`.
    #[must_use]
    pub fn with_biases(mut self, gate: Tensor, up: Tensor, down: Tensor) -> Self {
        self.bank.biases = Some([gate, up, down]);
        self
    }

    /// Adds an expert that every token passes through. If there is a `gate`, the sigmoid of its one
    /// output is that expert's weight.
    #[must_use]
    pub fn with_shared(self, gate_up: GatedLinear, down: Linear, gate: Option<Linear>) -> Self {
        Self { shared: Some(Shared { gate_up, down, gate }), ..self }
    }

    /// `forward(xs) + residual`.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.run(xs, None, Some(residual))
    }

    /// `forward` with your own choices, up to 16 for each of the rows of `xs`.
    ///
    /// An expert out of range is an error on the CPU. On CUDA it gives its token NaN.
    pub fn forward_routed(&self, xs: &Tensor, routing: &Routing) -> Result<Tensor> {
        self.run(xs, Some(routing), None)
    }

    fn check_input(&self, xs: &Tensor, residual: Option<&Tensor>) -> Result<()> {
        let Bank { matrices, biases, gating, .. } = &self.bank;
        let hidden = matrices[0].all.columns;
        CHECK.float("x", xs)?;
        if CHECK.width("x", xs)? != hidden {
            return Err(CHECK.bad_shape("x", xs, format_args!("[.., {hidden}]")));
        }
        matrices.iter().try_for_each(|of| check_weight(CHECK, &of.all, xs))?;
        for (bias, of) in biases.iter().flatten().zip(matrices) {
            CHECK.operand("a bias", bias, &[of.count, of.all.rows], xs)?;
        }
        match *gating {
            Gating::Plain(activation) => activation.check_for_layer(CHECK)?,
            Gating::Clamped { alpha, limit } => {
                CHECK.that(alpha.is_finite(), "alpha", alpha, "a finite number")?;
                CHECK.that(limit > 0., "the limit", limit, "a positive number")?;
            }
        }
        self.norm.iter().try_for_each(|norm| norm.check(CHECK, "the norm's weight", xs))?;
        residual.map_or(Ok(()), |residual| CHECK.operand("the residual", residual, xs.dims(), xs))
    }

    fn logits(&self, x: &Tensor, norm: Option<&RmsNorm>) -> Result<(&Router, Tensor)> {
        let Some((layer, router)) = &self.router else {
            return Err(CHECK.error("there is no router: call with_router, or forward_routed"));
        };
        let logits = layer.layer()?.forward_behind(norm, x)?;
        CHECK.shape("the router's logits", &logits, &[x.dim(0)?, self.bank.matrices[0].count])?;
        RouteCall::new(router, &logits)?;
        Ok((router, logits))
    }

    fn run(
        &self,
        xs: &Tensor,
        routing: Option<&Routing>,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let _span = trace_span!("experts").entered();
        self.check_input(xs, residual)?;
        let hidden = self.bank.matrices[0].all.columns;
        let shape @ [tokens, _] = [xs.elem_count() / hidden, hidden];
        let x = &reshaped(xs, &shape)?;
        let invariant = crate::kernel::call::invariance::is_wanted();
        let is_unsorted = match x.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) if !invariant => {
                let given = routing.and_then(|routing| routing.experts.dims().last().copied());
                let choices = given.or(self.router.as_ref().map(|(_, router)| router.choices));
                let (choices, norm) =
                    (choices.unwrap_or(0).min(MAX_CHOICES as usize), self.norm.as_ref());
                crate::kernel::cuda::experts::chosen::applies(&self.bank, x, choices, norm)?
            }
            _ => false,
        };
        // Each of those kernels applies the norm for itself, which saves a launch.
        let norm = self.norm.as_ref().filter(|_| is_unsorted);
        let x = &normed(self.norm.as_ref().filter(|_| norm.is_none()), x)?;
        let own;
        let choices = match routing {
            Some(routing) => check_routing(routing, x).map(|()| Choices::Made(routing))?,
            None => {
                own = self.logits(x, norm)?;
                Choices::Open(own.0, &own.1)
            }
        };
        if tokens == 0 {
            return xs.zeros_like();
        }

        let (mut shared, mut shared_gate) = (None, None);
        if let Some(Shared { gate_up, down, gate }) = &self.shared {
            CHECK.shape(
                "the shared expert's result",
                shared.insert(gate_up.layer().forward_behind(norm, x)?.apply(down)?),
                &shape,
            )?;
            shared_gate =
                gate.as_ref().map(|gate| gate.layer()?.forward_behind(norm, x)).transpose()?;
            shared_gate
                .iter()
                .try_for_each(|gate| CHECK.shape("the shared expert's gate", gate, &[tokens, 1]))?;
        }
        let residual = residual.map(|residual| reshaped(residual, &shape)).transpose()?;
        let call = ExpertsCall {
            check: CHECK,
            bank: &self.bank,
            x,
            is_unsorted,
            invariant,
            norm,
            choices,
            shared,
            shared_gate,
            residual,
        };
        self.multiply(call)?.reshape(xs.shape())
    }

    fn multiply(&self, call: ExpertsCall) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if call.x.device().is_cuda()
            && !matches!(self.bank.gating, Gating::Plain(function) if !function.has_kernel())
            && !crate::kernel::dispatch::needs_reference(&call.tensors())
            && crate::kernel::cuda::experts::takes_choices(&call)
        {
            return self.on_cuda(&call);
        }
        if let Choices::Open(router, logits) = call.choices {
            return self
                .multiply(ExpertsCall { choices: Choices::Made(&router.route(logits)?), ..call });
        }
        by_expert::forward(&ExpertsCall { x: &normed(call.norm, call.x)?, norm: None, ..call })
    }

    #[cfg(feature = "cuda")]
    fn on_cuda(&self, call: &ExpertsCall) -> Result<Tensor> {
        // A linear layer converts the dense weights that came from candle's quantised tensors.
        let mut dense = self.bank.matrices.iter().filter(|of| of.all.packed.is_none());
        dense.try_for_each(|of| CHECK.alike("the weight", &of.all.data, call.x))?;
        crate::kernel::cuda::experts::forward(call)
    }
}

fn check_routing(Routing { experts, weights }: &Routing, x: &Tensor) -> Result<()> {
    let [_, choices] = CHECK.dims("the chosen experts", experts, "[tokens, choices]")?;
    let (shape, fits) = ([x.dim(0)?, choices], (1..=MAX_CHOICES as usize).contains(&choices));
    CHECK.that(fits, "the number of choices", choices, format_args!("1 to {MAX_CHOICES}"))?;
    CHECK.countable("the number of tokens' choices", &shape)?;
    CHECK.indices("the chosen experts", experts, &shape, x)?;
    CHECK.shape("their weights", weights, &shape)?;
    CHECK.parameter("their weights", weights, x)
}

impl Module for Experts {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.run(xs, None, None)
    }
}
