use crate::kernel::abi::experts::{ROUTE_THREADS, RouteParams};
use crate::kernel::abi::kernels;
use crate::kernel::call::router::{RouteCall, Router, Routing};
use crate::kernel::cuda::launch::{Grid, Launcher, Queue};
use crate::kernel::dispatch::run_on_cuda;
use crate::kernel::plan::FEW_TOKENS;
use candle_core::{Context, DType, Result, Tensor};

/// All but the results.
pub fn describe(launcher: &mut Launcher, router: &Router, logits: &Tensor) -> Result<RouteParams> {
    Ok(RouteParams {
        logits: launcher.numbers(logits)?,
        selection_bias: launcher.numbers(&router.selection_bias)?,
        expert_scales: launcher.numbers(&router.expert_scales)?,
        tokens: logits.dim(0)? as i32,
        experts: logits.dim(1)? as i32,
        choices: router.choices as i32,
        groups: router.groups[0] as i32,
        chosen_groups: router.groups[1] as i32,
        sigmoid: router.sigmoid.into(),
        renormalized: router.renormalized.into(),
        scale: router.scale,
        ..RouteParams::default()
    })
}

pub fn route(call @ &RouteCall { router, logits, tokens }: &RouteCall) -> Result<Routing> {
    let (shape, mut chosen) = ((tokens, router.choices), None);
    let weights = run_on_cuda(&call.tensors(), shape, |inputs| {
        let (queue, pairs) = (Queue::new(inputs, logits)?, tokens * router.choices);
        let mut weights = queue.allocate(DType::F32, pairs)?;
        let mut launcher = queue.launcher(inputs);
        let params = RouteParams {
            chosen: launcher.output(chosen.insert(queue.allocate(DType::U32, pairs)?))?,
            weights: launcher.output(&mut weights)?,
            ..describe(&mut launcher, router, logits)?
        };
        let grid = Grid::new(tokens.div_ceil(ROUTE_THREADS as usize / 32), ROUTE_THREADS);
        let kernel = queue.gpu.kernel(
            kernels::ROUTE,
            &logits.dim(1)?.next_power_of_two().max(128).to_string(),
            ROUTE_THREADS,
            0,
        )?;
        // With a few tokens this kernel runs between two products that have this kind of grid.
        let grid = if tokens <= FEW_TOKENS { grid.paired(&queue.gpu, &kernel) } else { grid };
        launcher.launch(&kernel, grid, &params)?;
        drop(launcher);
        Ok(weights)
    })?;
    Ok(Routing::new(chosen.context("internal error: no choices")?.into_tensor(shape)?, weights))
}
