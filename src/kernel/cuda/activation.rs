use super::launch::{Grid, Output, Queue};
use super::views::{Packing, activation_code, width};
use crate::kernel::abi::{
    ACTIVATION_PACKS, ACTIVATION_SOFT_CAP, ActivationParams, Divisor, MAP_THREADS, kernels,
};
use crate::kernel::call::activation::ActivationCall;
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, Result};

pub fn activation(call: &ActivationCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, gate) = (Queue::new(inputs, &call.gate)?, &call.gate);
    let mut packing = Packing::new(call.dtype);
    packing.tensors([gate].into_iter().chain(&call.up));
    let packs = gate.elem_count() / packing.size();
    let mut result = queue.allocate(call.dtype, gate.elem_count())?;

    let mut launcher = queue.launcher(inputs);
    let params = ActivationParams {
        gate: launcher.rows(gate)?,
        up: launcher.optional_rows(call.up.as_ref())?,
        out: launcher.output(&mut result)?,
        packs: packs as u64,
        packs_per_row: Divisor::new(width(gate) / packing.size()),
        activation: call.soft_cap.map_or(activation_code(call.activation), |_| ACTIVATION_SOFT_CAP),
        soft_cap: call.soft_cap.unwrap_or(0.),
    };
    let grid = Grid::new(packs.div_ceil((MAP_THREADS * ACTIVATION_PACKS) as usize), MAP_THREADS);
    let mut suffix = packing.suffix();
    if gate.dtype() != call.dtype {
        suffix.insert_str(0, "of_bf16_");
    }
    launcher.run(kernels::ACTIVATION, &suffix, grid, &params)?;
    drop(launcher);
    Ok(result)
}
