//! A rank's shard of a model that is split, and the all-reduce of the ranks' results.

use super::config::{Config, LayerConfig, MixerConfig};
use super::tensors::{Bias, Tensors};
use crate::kernel::call::activation::Activation;
use crate::nn::weight::slice::{self, Runs, STRIP};
use crate::ops::activation::gated;
use crate::{GatedLinear, Linear, parallel::Group};
use candle_core::{Module, Result, Tensor};
use std::ops::Range;

/// The indices that a rank holds, along one dimension of a tensor.
#[derive(Clone, Debug)]
pub struct Own {
    pub all: usize,
    pub runs: Runs,
}

impl From<usize> for Own {
    fn from(all: usize) -> Self {
        Self::within(all, 0..all)
    }
}

impl Own {
    fn within(all: usize, run: Range<usize>) -> Self {
        Self { all, runs: Vec::from_iter([run]) }
    }

    pub fn len(&self) -> usize {
        slice::count(&self.runs)
    }

    pub fn is_all(&self) -> bool {
        self.len() == self.all
    }

    /// From heads to their rows.
    pub fn times(&self, size: usize) -> Self {
        let runs = self.runs.iter().map(|run| run.start * size..run.end * size).collect();
        Self { all: self.all * size, runs }
    }

    /// In a tensor that has `next`'s indices after these.
    pub fn then(mut self, next: &Self) -> Self {
        let first = self.all;
        self.runs.extend(next.runs.iter().map(|run| first + run.start..first + run.end));
        Self { all: first + next.all, ..self }
    }

    pub fn repeated(&self, count: usize) -> Self {
        match self.is_all() {
            true => (count * self.all).into(),
            false => (1..count).fold(self.clone(), |all, _| all.then(self)),
        }
    }

    /// Cuts them out of a small tensor.
    pub fn of(&self, tensor: Tensor, dim: usize) -> Result<Tensor> {
        if self.is_all() {
            return Ok(tensor);
        }
        let parts = self.runs.iter().map(|run| tensor.narrow(dim, run.start, run.len()));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, dim)?.force_contiguous()
    }
}

#[derive(Clone, Debug)]
pub struct Shard {
    /// `None` for a model that is whole.
    pub group: Option<Group>,
    /// So many of a feed-forward block's columns share their scales, and so stay together.
    pub unit: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { group: None, unit: STRIP };

    fn place(&self) -> [usize; 2] {
        self.group.as_ref().map_or([0, 1], |group| [group.rank(), group.ranks()])
    }

    /// The first rank alone has the head, and the biases of what is summed.
    pub fn is_first(&self) -> bool {
        self.place()[0] == 0
    }

    /// Where there are fewer heads than ranks, neighbours have the same one.
    pub fn heads(&self, all: usize) -> Own {
        let [rank, ranks] = self.place();
        let first = rank * all / ranks;
        Own::within(all, first..first + all.div_ceil(ranks))
    }

    /// A feed-forward block's columns, divided as evenly as their scales allow.
    pub fn columns(&self, all: usize) -> Own {
        let [rank, ranks] = self.place();
        let unit = if all.div_ceil(self.unit) >= ranks { self.unit } else { STRIP };
        let edge = |rank: usize| all.min((rank * all.div_ceil(unit)).div_ceil(ranks) * unit);
        Own::within(all, edge(rank)..edge(rank + 1))
    }

    pub fn sum(&self) -> Sum {
        Sum(self.group.clone())
    }
}

/// What keeps a model from being split among `ranks`, if anything does.
pub fn obstacle(config: &Config, unit: usize, ranks: usize) -> Option<String> {
    let uneven = |layer: &LayerConfig| match &layer.mixer {
        MixerConfig::DeltaNet(net) => (!net.heads.key_heads.is_multiple_of(ranks))
            .then(|| format!("{} key heads in its linear attention", net.heads.key_heads)),
        MixerConfig::Attention(own) | MixerConfig::Latent(own, _) => {
            match (own.heads, own.kv_heads) {
                (heads, _) if !heads.is_multiple_of(ranks) => Some(format!("{heads} heads")),
                (_, heads) if heads.is_multiple_of(ranks) || ranks.is_multiple_of(heads) => None,
                (_, heads) => Some(format!("{heads} KV heads")),
            }
        }
    };
    let narrow = |layer: &LayerConfig| {
        let (dense, mixture) = layer.mlps();
        // Unlike a dense block, an expert cannot be given zeros for columns that it shares with another rank.
        let experts = mixture.into_iter().flat_map(|own| [own.width, own.shared_width]);
        let dense = dense.map(|own| (own.width, STRIP, "feed-forward blocks"));
        let mut widths = experts.map(|width| (width, unit, "experts")).chain(dense);
        let (width, unit, what) =
            widths.find(|&(width, unit, _)| width > 0 && width.div_ceil(unit) < ranks)?;
        Some(format!("{what} of {width} columns, which go {unit} at a time"))
    };
    config.layers.iter().find_map(uneven).or_else(|| config.layers.iter().find_map(narrow))
}

/// Adds up the ranks' parts of a block's result.
#[derive(Clone, Debug)]
pub struct Sum(Option<Group>);

impl Sum {
    pub fn of(&self, part: Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(part, |part, group| group.sum(&part))
    }

    /// Adds `state` too. A whole model does that inside `block`, and a split one after the sum.
    pub fn onto(
        &self,
        state: &Tensor,
        block: impl FnOnce(Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        match &self.0 {
            Some(group) => gated(Activation::Sum, &group.sum(&block(None)?)?, state),
            None => block(Some(state)),
        }
    }
}

/// A block's last projection, of which a rank holds the columns that it has inputs for.
#[derive(Debug)]
pub struct Output {
    layer: Linear,
    /// Where those lie among the weight's columns, if it has others: a packed weight cannot be cut
    /// between columns that share a scale. The others get zeros.
    places: Option<Own>,
    sum: Sum,
}

/// One that every rank holds whole.
impl From<Linear> for Output {
    fn from(layer: Linear) -> Self {
        Self { layer, places: None, sum: Sum(None) }
    }
}

impl Output {
    pub fn load(
        module: &str,
        rows: usize,
        columns: &Own,
        bias: Bias,
        from: &mut Tensors,
    ) -> Result<Self> {
        let weight = from.part(module, [&rows.into(), columns])?;
        let held = weight.shape()[1];
        let places = (held != columns.len()).then(|| {
            let first = if held == columns.all {
                0
            } else {
                slice::covering(&columns.runs, columns.all).start
            };
            let runs = columns.runs.iter().map(|run| run.start - first..run.end - first);
            Own { all: held, runs: runs.collect() }
        });
        let bias = from.bias(module, rows, bias)?.filter(|_| from.shard.is_first());
        Ok(Self { layer: Linear::new(weight, bias), places, sum: from.shard.sum() })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.sum.of(self.layer.forward(&self.spread(x)?)?)
    }

    pub fn forward_residual(&self, x: &Tensor, state: &Tensor) -> Result<Tensor> {
        let x = &self.spread(x)?;
        self.sum.onto(state, |state| match state {
            Some(state) => self.layer.forward_residual(x, state),
            None => self.layer.forward(x),
        })
    }

    /// [`forward_residual`](Self::forward_residual) of what `gated` makes of the state.
    pub fn add_gated(&self, gated: &GatedLinear, state: &Tensor) -> Result<Tensor> {
        match self.places {
            Some(_) => self.forward_residual(&gated.forward(state)?, state),
            None => {
                self.sum.onto(state, |residual| gated.forward_through(state, &self.layer, residual))
            }
        }
    }

    fn spread(&self, x: &Tensor) -> Result<Tensor> {
        let Some(Own { all, runs }) = &self.places else { return Ok(x.clone()) };
        let (wide, mut first) = (Tensor::zeros((x.dim(0)?, *all), x.dtype(), x.device())?, 0);
        for run in runs {
            wide.slice_set(&x.narrow(1, first, run.len())?.contiguous()?, 1, run.start)?;
            first += run.len();
        }
        Ok(wide)
    }
}
