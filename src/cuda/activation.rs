use super::launch::{Grid, Queue};
use super::views::{Packing, width};
use crate::abi::{self, ACTIVATION_PACKS, ActivationParams, Divisor, MAP_THREADS};
use crate::inputs::Inputs;
use crate::spec::activation::{Activation, ActivationCall};
use candle_core::{CudaStorage, Result};

pub fn activation(call: &ActivationCall, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage> {
    let (queue, gate) = (Queue::new(inputs, &call.gate)?, &call.gate);
    let mut packing = Packing::new(gate.dtype());
    packing.tensors([gate].into_iter().chain(&call.up));
    let packs = gate.elem_count() / packing.size();
    let mut result = queue.allocate(gate.dtype(), gate.elem_count())?;

    let mut launcher = queue.launcher(inputs);
    let params = ActivationParams {
        gate: launcher.rows(gate)?,
        up: launcher.optional_rows(call.up.as_ref())?,
        out: launcher.write(&mut result)?,
        packs: packs as u64,
        packs_per_row: Divisor::new(width(gate) / packing.size()),
        activation: match call.activation {
            Activation::Silu => abi::ACTIVATION_SILU,
            Activation::GeluTanh => abi::ACTIVATION_GELU_TANH,
            Activation::GeluErf => abi::ACTIVATION_GELU_ERF,
            Activation::Sum => abi::ACTIVATION_SUM,
        },
    };
    let grid = Grid::new(packs.div_ceil((MAP_THREADS * ACTIVATION_PACKS) as usize), MAP_THREADS);
    launcher.run("activation", &packing.kernel_name("activation"), grid, &params)?;
    drop(launcher);
    Ok(result)
}
