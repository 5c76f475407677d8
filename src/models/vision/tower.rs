//! The network that all three towers are: patches with learnt positions, layers that norm first, and a head that merges
//! each square of patches into one of the model's embeddings.

use super::config::{Family, TowerConfig};
use super::names::Names;
use super::pixels::patch_places;
use crate::models::encoders::Attention;
use crate::models::tensors::{Bias, Naming, NormConfig, Tensors};
use crate::ops::unpack::converted;
use crate::{Activation, LayerNorm, Linear, PackedSequences, RopeConfig, RopeTable, Weight};
use candle_core::{DType, Device, Module, Result, Tensor};

/// Qwen's RoPE has positions for a side of so many patches, which is more than any view has.
const MAX_PATCHES_SIDE: usize = 1 << 13;

#[derive(Debug)]
pub struct Network {
    patches: Linear,
    /// `[side * side, hidden]`.
    positions: Weight,
    layers: Vec<Layer>,
    last_norm: LayerNorm,
    head: Vec<Linear>,
    dtype: DType,
}

#[derive(Debug)]
struct Layer {
    attention: Attention,
    /// The first has the norm and the activation.
    mlp: [Linear; 2],
}

impl Network {
    pub fn load(config: &TowerConfig, names: &Names, from: &mut Tensors) -> Result<Self> {
        let &TowerConfig { hidden, heads, eps, .. } = config;
        let rope = (config.family == Family::Qwen)
            .then(|| rope(hidden / heads, config.rope_theta, from.device))
            .transpose()?;
        let layers =
            (0..config.layers).map(|index| Layer::load(config, names, index, rope.clone(), from));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            patches: load_patches(config, &names.patches, from)?,
            positions: from.matrix(&names.positions, [config.positions_side.pow(2), hidden])?,
            last_norm: from.layer_norm(&names.last_norm, hidden, eps, Bias::Yes)?,
            head: load_head(config, &names.head, from)?,
            dtype: from.dtype,
        })
    }

    /// From one view's [patches](super::pixels::patches) to a row for each token of its `grid`.
    pub fn forward(
        &self,
        config: &TowerConfig,
        patches: Tensor,
        grid: [usize; 2],
    ) -> Result<Tensor> {
        let (device, places) =
            (&self.positions.device(), Vec::from_iter(patch_places(grid, config.merged)));
        let patches = converted(patches.to_device(device)?, self.dtype)?;
        let learnt = self.learnt_positions(
            &places,
            grid.map(|len| len * config.merged),
            config.positions_side,
        )?;
        let mut hidden = self.patches.forward_residual(&patches, &learnt)?;
        drop((patches, learnt));

        let sequence = PackedSequences::new(&[places.len()], device)?;
        let on_axis = |axis: usize| places.iter().map(move |place| place[axis] as u32);
        let positions =
            Tensor::from_iter(on_axis(1).chain(on_axis(0)), device)?.reshape((2, ()))?;
        for Layer { attention, mlp: [up, down] } in &self.layers {
            hidden = attention.add_to(&hidden, &sequence, &positions)?;
            hidden = down.forward_residual(&up.forward(&hidden)?, &hidden)?;
        }
        let tokens =
            self.last_norm.forward(&hidden)?.reshape((grid[0] * grid[1], (), config.hidden))?;
        let merged = match config.family {
            Family::Gemma => tokens.to_dtype(DType::F32)?.mean(1)?.to_dtype(self.dtype)?,
            _ => tokens.flatten_from(1)?,
        };
        self.head.iter().try_fold(merged, |rows, layer| layer.forward(&rows))
    }

    /// A view of another size than the learnt square gets that stretched over it, bilinearly and corner to corner.
    fn learnt_positions(
        &self,
        places: &[[usize; 2]],
        size: [usize; 2],
        side: usize,
    ) -> Result<Tensor> {
        let device = &self.positions.device();
        let rows = |ids: &mut dyn Iterator<Item = usize>, dtype| {
            self.positions.embed(&Tensor::from_iter(ids.map(|id| id as u32), device)?, dtype)
        };
        if size == [side; 2] {
            return rows(&mut places.iter().map(|[column, row]| row * side + column), self.dtype);
        }
        // The lower or the upper neighbour on an axis, and its weight.
        let neighbour = |place: &[usize; 2], axis: usize, is_upper: bool| {
            let at = (place[axis] * (side - 1)) as f32 / (size[axis] - 1).max(1) as f32;
            (
                (at as usize + usize::from(is_upper)).min(side - 1),
                if is_upper { at.fract() } else { 1. - at.fract() },
            )
        };
        let corner = |index: usize| {
            let taps = Vec::from_iter(places.iter().map(|place| {
                [neighbour(place, 0, index & 1 > 0), neighbour(place, 1, index & 2 > 0)]
            }));
            let weights =
                Tensor::from_iter(taps.iter().map(|[column, row]| column.1 * row.1), device)?;
            rows(&mut taps.iter().map(|[column, row]| row.0 * side + column.0), DType::F32)?
                .broadcast_mul(&weights.unsqueeze(1)?)
        };
        (1..4).try_fold(corner(0)?, |sum, index| sum + corner(index)?)?.to_dtype(self.dtype)
    }
}

impl Layer {
    fn load(
        config: &TowerConfig,
        names: &Names,
        index: usize,
        rope: Option<RopeTable>,
        from: &mut Tensors,
    ) -> Result<Self> {
        let (&TowerConfig { hidden, width, .. }, own) = (config, &names.layer);
        let name = |module: &str| format!("{}{index}.{module}", names.layers);
        let [first_norm, second_norm] =
            own.norms.map(|norm| from.layer_norm(&name(norm), hidden, config.eps, Bias::Yes));
        let qkv = Vec::from_iter(
            own.qkv.iter().map(|module| (name(module), (3 * hidden / own.qkv.len()).into())),
        );
        let qkv = from.linear(&qkv, hidden, Bias::Yes)?.with_norm(first_norm?);
        let mut linear = |module, [rows, columns]: [usize; 2]| {
            from.linear(&[(name(module), rows.into())], columns, Bias::Yes)
        };
        let attention = Attention::new(
            qkv,
            linear(own.output, [hidden, hidden])?,
            [config.heads, hidden],
            rope,
        );
        let up = linear(own.mlp[0], [width, hidden])?
            .with_norm(second_norm?)
            .with_activation(config.activation);
        Ok(Self { attention, mlp: [up, linear(own.mlp[1], [hidden, width])?] })
    }
}

/// The first half of a head's pairs turn by the row, and the others by the column, with the same frequencies again.
fn rope(dim: usize, theta: f64, device: &Device) -> Result<RopeTable> {
    let (pairs, each) = (0..dim / 2, (dim / 4).max(1));
    let divisors = pairs.clone().map(|pair| theta.powf((pair % each) as f64 / each as f64));
    let table = RopeTable::new(
        &RopeConfig::new(dim, 1.).divisors(divisors.collect()),
        MAX_PATCHES_SIDE,
        device,
    )?;
    table.with_axes(&Vec::from_iter(pairs.map(|pair| usize::from(pair >= each))))
}

/// A convolution whose stride is its size is a product. Qwen's has a kernel for each frame, and an image's frames are equal.
fn load_patches(config: &TowerConfig, module: &str, from: &mut Tensors) -> Result<Linear> {
    let (&TowerConfig { hidden, patch, frames, .. }, naming) = (config, from.naming);
    let mut read = |part: &str, shape: &[usize]| {
        from.dense(&format!("{module}.{part}"), shape, DType::F32, &Device::Cpu)
    };
    let kernel = match (config.family, naming) {
        (Family::Qwen, Naming::Transformers) => {
            read("weight", &[hidden, 3, frames, patch, patch])?.sum(2)?
        }
        (Family::Qwen, Naming::Gguf) => {
            (read("weight", &[hidden, 3, patch, patch])?
                + read("weight.1", &[hidden, 3, patch, patch])?)?
        }
        _ => read("weight", &[hidden, 3, patch, patch])?,
    };
    let weight = kernel.flatten_from(1)?.to_dtype(from.dtype)?.to_device(from.device)?;
    Ok(Linear::new(weight, from.bias(module, hidden, Bias::Yes)?))
}

fn load_head(
    config: &TowerConfig,
    [first, second]: &[String; 2],
    from: &mut Tensors,
) -> Result<Vec<Linear>> {
    let &TowerConfig { hidden, output, eps, .. } = config;
    let merged = hidden * config.merged.pow(2);
    let mut linear = |module: &String, rows: usize, bias| {
        from.linear(&[(module.clone(), rows.into())], merged, bias)
    };
    Ok(match config.family {
        Family::Qwen => vec![
            linear(first, merged, Bias::Yes)?.with_activation(Activation::Gelu),
            linear(second, output, Bias::Yes)?,
        ],
        Family::SmolVlm => vec![linear(first, output, Bias::No)?],
        Family::Gemma => {
            // A GGUF file's norm has the 1 added already.
            let norm = from.norm(
                first,
                hidden,
                NormConfig { eps, unit_offset: from.naming == Naming::Transformers },
            )?;
            let weight = from.dense(second, &[hidden, output], from.dtype, &Device::Cpu)?;
            vec![
                Linear::new(weight.t()?.contiguous()?.to_device(from.device)?, None)
                    .with_norm(norm),
            ]
        }
    })
}
