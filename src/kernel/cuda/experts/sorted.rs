//! Many tokens' experts: sort their choices by expert, multiply twice, and add up.

use super::{describe_gating, gating_biases};
use crate::kernel::abi::experts::*;
use crate::kernel::abi::kernels::{self, Kernels};
use crate::kernel::abi::{Divisor, MAP_THREADS, Ptr};
use crate::kernel::call::experts::ExpertsCall;
use crate::kernel::cuda::launch::{Grid, Launcher, Queue};
use crate::kernel::cuda::linear::mapped::{MapOfRows, MappedProduct};
use crate::kernel::cuda::views::{self, Packing};
use crate::kernel::dispatch::run_on_cuda;
use candle_core::{DType, IndexOp, Result, Tensor};
use std::ops::Range;

/// Each block of the sort reads every pair, so more blocks would gain nothing.
const MAX_SORT_BLOCKS: usize = 32;

/// The words of a [`Sorted`].
struct Map {
    words: Tensor,
    tiles: usize,
    pairs: usize,
}

/// The words that hold each field of a [`Sorted`].
fn fields(tiles: usize, pairs: usize) -> [Range<usize>; 3] {
    let (sources, rows) = (4 * tiles, 4 * tiles + 2 * pairs);
    [0..sources, sources..rows, rows..rows + pairs]
}

fn sorted_at(start: Ptr, tiles: usize, pairs: usize) -> Sorted {
    let [tiles, sources, rows] = fields(tiles, pairs).map(|words| start + 4 * words.start as u64);
    Sorted { tiles, sources, rows }
}

impl Map {
    fn new(call: &ExpertsCall, tile_rows: usize) -> Result<Self> {
        let (chosen, [tokens, choices]) = (&call.routing()?.experts, call.pairs());
        let (pairs, experts) = (tokens * choices, call.bank.matrices[0].count);
        // Each expert's last tile may be short.
        let tiles = pairs.min(pairs / tile_rows + experts);
        let [.., Range { end: len, .. }] = fields(tiles, pairs);
        let words = run_on_cuda(&[chosen], len, |inputs| {
            let queue = Queue::new(inputs, chosen)?;
            let mut result = queue.allocate(DType::U32, len)?;
            let mut launcher = queue.launcher(inputs);
            let params = SortParams {
                sorted: sorted_at(launcher.output(&mut result)?, tiles, pairs),
                chosen: launcher.indices(Some(chosen))?,
                chosen_row_stride: views::heads(0, chosen.layout(), chosen.dtype()).head_stride,
                choices: Divisor::new(choices),
                pairs: pairs as i32,
                experts: experts as i32,
                tiles: tiles as i32,
                tile_rows: tile_rows as i32,
            };
            launcher.run(
                kernels::SORT_PAIRS,
                "",
                Grid::new(pairs.div_ceil(SORT_THREADS as usize).min(MAX_SORT_BLOCKS), SORT_THREADS),
                &params,
            )?;
            drop(launcher);
            Ok(result)
        })?;
        Ok(Self { words, tiles, pairs })
    }

    /// Runs one of the kernels that have a thread for each pack in `grid_rows` rows of a `[rows, width]` result.
    fn each_pack<P: Copy>(
        &self,
        kernels: Kernels<P>,
        (packing, dtype): (Packing, DType),
        (grid_rows, shape @ [rows, width]): (usize, [usize; 2]),
        tensors: &[&Tensor],
        describe: impl FnOnce(&mut Launcher, PackGrid, Sorted, Ptr) -> Result<P>,
    ) -> Result<Tensor> {
        run_on_cuda(&[tensors, &[&self.words]].concat(), &shape, |inputs| {
            let (queue, in_row) = (Queue::new(inputs, &self.words)?, width / packing.size());
            let mut result = queue.allocate(dtype, rows * width)?;
            let mut launcher = queue.launcher(inputs);
            let grid = PackGrid {
                packs: (grid_rows * in_row) as u64,
                packs_per_row: Divisor::new(in_row),
            };
            let sorted = sorted_at(launcher.read(&self.words)?, self.tiles, self.pairs);
            let out = launcher.output(&mut result)?;
            let params = describe(&mut launcher, grid, sorted, out)?;
            let grid = Grid::new((grid_rows * in_row).div_ceil(MAP_THREADS as usize), MAP_THREADS);
            launcher.run(kernels, &packing.suffix(), grid, &params)?;
            drop(launcher);
            Ok(result)
        })
    }

    /// `x` has a row for each token, or is sorted already. It is copied only if the product can't read it as it lies.
    fn multiply(&self, product: &MappedProduct, x: &Tensor, by_token: bool) -> Result<Tensor> {
        let [tiles, sources, _] = fields(self.tiles, self.pairs);
        let (tiles, sources) = (&self.words.i(tiles)?, &self.words.i(sources)?);
        let (columns, dtype) = (x.dim(1)?, product.input_dtype());
        let orders = product.matrices.orders.as_ref().map(|orders| &orders.table);
        let mut packing = Packing::new(dtype);
        let shape = [self.pairs, columns.next_multiple_of(packing.size())];
        packing.tensors([x]);
        packing.wide &= x.dtype() == dtype && orders.is_none();
        if packing.wide && (!by_token || product.gathers) {
            return product.run(x, MapOfRows { tiles, sources: by_token.then_some(sources) });
        }
        let choices = (self.pairs / x.dim(0)?) as i32;
        let tensors = Vec::from_iter(orders.into_iter().chain([x]));
        let sorted = self.each_pack(
            kernels::GATHER_ROWS,
            (packing, dtype),
            (if packing.wide { x.dim(0)? } else { self.pairs }, shape),
            &tensors,
            |launcher, grid, sorted, out| {
                let orders = orders.map_or(Ok(0), |orders| launcher.read(orders))?;
                let (x, columns, by_token) =
                    (launcher.numbers(x)?, columns as i32, by_token.into());
                Ok(GatherRowsParams { grid, sorted, x, orders, out, columns, choices, by_token })
            },
        )?;
        product.run(&sorted, MapOfRows { tiles, sources: None })
    }

    fn gate(&self, call: &ExpertsCall, [gate, up]: [&Tensor; 2]) -> Result<Tensor> {
        let tensors = Vec::from_iter(gating_biases(call.bank).chain([gate, up]));
        let (mut packing, shape) = (Packing::new(gate.dtype()), gate.dims2()?.into());
        packing.tensors(tensors.iter().copied());
        self.each_pack(
            kernels::EXPERT_GATE,
            (packing, gate.dtype()),
            (self.pairs, shape),
            &tensors,
            |launcher, grid, sorted, out| {
                let products = [launcher.numbers(gate)?, launcher.numbers(up)?];
                let (gating, activation) = describe_gating(launcher, call.bank)?;
                Ok(ExpertGateParams { grid, sorted, products, gating, out, activation })
            },
        )
    }

    fn combine(&self, call: &ExpertsCall, products: &Tensor) -> Result<Tensor> {
        let (bias, [tokens, choices]) =
            (call.bank.biases.as_ref().map(|all| &all[2]), call.pairs());
        let mut tensors = Vec::from_iter(
            bias.into_iter().chain(&call.shared).chain(&call.residual).chain([products]),
        );
        let (mut packing, shape) = (Packing::new(products.dtype()), [tokens, products.dim(1)?]);
        packing.tensors(tensors.iter().copied());
        tensors.extend(call.shared_gate.iter().chain([&call.routing()?.weights]));
        self.each_pack(
            kernels::COMBINE,
            (packing, products.dtype()),
            (tokens, shape),
            &tensors,
            |launcher, grid, sorted, out| {
                Ok(CombineParams {
                    grid,
                    sorted,
                    products: launcher.numbers(products)?,
                    weights: launcher.numbers(&call.routing()?.weights)?,
                    bias: launcher.numbers(bias)?,
                    shared: launcher.numbers(&call.shared)?,
                    shared_gate: launcher.numbers(&call.shared_gate)?,
                    residual: launcher.numbers(&call.residual)?,
                    out,
                    choices: choices as i32,
                })
            },
        )
    }
}

pub fn forward(call: &ExpertsCall) -> Result<Tensor> {
    let ([gate, up, down], [tokens, choices]) = (&call.bank.matrices, call.pairs());
    let card = Queue::on(call.x.device().as_cuda_device()?)?.gpu.card;
    let product = |matrices, gated| {
        MappedProduct::new(
            matrices,
            gated,
            (tokens * choices, call.x.dtype()),
            call.invariant,
            &card,
        )
    };
    let first = product(gate, call.bank.alike.then_some(call.bank));
    let up = (!call.bank.alike).then(|| product(up, None));
    let down = product(down, None);
    let tile_rows =
        up.iter().chain([&first]).map(MappedProduct::tile_rows).fold(down.tile_rows(), usize::min);

    let map = Map::new(call, tile_rows)?;
    let mut hidden = map.multiply(&first, call.x, true)?;
    if let Some(up) = &up {
        hidden = map.gate(call, [&hidden, &map.multiply(up, call.x, true)?])?;
    }
    map.combine(call, &map.multiply(&down, &hidden, false)?)
}
