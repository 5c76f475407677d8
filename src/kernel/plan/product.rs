//! The way that a linear layer's products go: through which kernel, or through which library.

use super::linear::{self, Kernel, Plan, Product};
use super::{Card, int8};
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::abi::linear::FP8_BLOCK;
use crate::kernel::call::linear::{Part, Rounding};
use crate::kernel::inputs::Few;
use candle_core::DType;

/// From here on, FP8 products gain more than rounding the tokens costs.
const MIN_FP8_TOKENS: usize = 33;
/// Past this many tokens, FP8 products go to cuBLAS.
const MAX_OWN_FP8_TOKENS: usize = 1024;
/// Up to this many tokens, our kernels on the CPU beat candle's GEMM for a dense weight in f32.
const MAX_CPU_F32_TOKENS: usize = 24;
/// The same for a weight in 16 bits, which that GEMM needs widened first.
const MAX_CPU_HALF_TOKENS: usize = 96;
/// The same for a transposed one in 16 bits. In f32 the GEMM reads that as fast as we do.
const MAX_CPU_TRANSPOSED_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// A kernel of ours, with the layer's epilogue in it.
    Cuda(Plan),
    Cpu,
    /// f32 activations are rounded to bf16, and that product is planned in its turn.
    RoundedToBf16,
    /// cuBLAS, with the activations rounded to FP8.
    Fp8,
    /// Our kernels, on a dense and aligned copy of the weight. Unlike cuBLAS, they are batch-invariant.
    DenseCopy,
    /// cuBLAS or candle's `matmul`, with a packed weight unpacked a slab at a time.
    Gemm,
}

/// All that a product's route on a GPU depends on, beside the card.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    /// Its `half` says whether the activations are f16 or bf16 as they come.
    pub product: Product,
    pub rounding: Rounding,
    /// Whether a dense weight has the activations' dtype, and its rows have no gaps.
    pub is_plain: bool,
    /// Whether those rows are 16-byte aligned too.
    pub is_aligned: bool,
    pub has_order: bool,
    pub is_invariant: bool,
}

/// One route for each part of a layer's outputs.
#[derive(Debug)]
pub struct LayerPlan {
    pub routes: Few<Route>,
    /// Whether the kernels take the input raw, and apply the norm and the order of columns themselves.
    pub takes_raw_input: bool,
}

impl LayerPlan {
    pub fn of(routes: impl Iterator<Item = Route>) -> Self {
        Self { routes: routes.collect(), takes_raw_input: false }
    }

    /// Only kernels for a few tokens take a raw input, and only if the norm is aligned.
    pub fn on_gpu(parts: &[Operands], is_norm_aligned: bool, card: &Card) -> Self {
        let raw = Self::of(parts.iter().map(|part| part.route(card)));
        let takes_raw = |(route, part): (&Route, &Operands)| {
            matches!(route, Route::Cuda(Plan { kernel, .. })
                if kernel.takes_norm() && (*kernel == Kernel::Gemv || !part.has_order))
        };
        let without_norm = |part: &Operands| Operands {
            product: Product { normed: false, ..part.product },
            ..*part
        };
        match is_norm_aligned && raw.routes.iter().zip(parts).all(takes_raw) {
            true => Self { takes_raw_input: true, ..raw },
            false if parts.iter().any(|part| part.product.normed) => {
                Self::of(parts.iter().map(|part| without_norm(part).route(card)))
            }
            false => raw,
        }
    }

    /// Whether one op does all the products and their epilogue.
    pub fn is_fused(&self) -> bool {
        self.routes.iter().all(|route| matches!(route, Route::Cuda(_) | Route::Cpu))
    }
}

impl Route {
    /// candle's GEMM takes many tokens where it may be faster than ours. Its order of sums depends on their
    /// number.
    pub fn on_cpu(part: &Part, is_invariant: bool) -> Self {
        use candle_core::utils::{has_accelerate, has_mkl};
        let is_ours_ahead = cfg!(target_arch = "x86_64") && !has_mkl() && !has_accelerate();
        let most = match part.matrix.data.dtype() {
            _ if is_invariant || part.matrix.packed.is_some() => usize::MAX,
            DType::F32 if part.matrix.is_transposed() => 0,
            _ if part.matrix.is_transposed() => MAX_CPU_TRANSPOSED_TOKENS,
            _ if is_ours_ahead => usize::MAX,
            DType::F32 => MAX_CPU_F32_TOKENS,
            _ => MAX_CPU_HALF_TOKENS,
        };
        if part.tokens() > most { Self::Gemm } else { Self::Cpu }
    }
}

impl Operands {
    fn route(&self, card: &Card) -> Route {
        let Self { product, rounding, is_plain, is_aligned, is_invariant, .. } = *self;
        let (Product { tokens, rows, columns, normed, .. }, is_packed) =
            (product, product.encoding.is_some());
        let rounds = rounding == Rounding::Half && is_packed && !product.half && card.has_mma();
        // Only the GEMV rounds f32 by itself, and it then takes no norm.
        if rounds && (tokens > 1 || normed || is_invariant) {
            return Route::RoundedToBf16;
        }
        let is_regular =
            rows.is_multiple_of(TILE_ROWS) && columns.is_multiple_of(FP8_BLOCK as usize);
        let suits_fp8 =
            product.half && is_regular && tokens >= MIN_FP8_TOKENS && card.has_fp8_products;
        if matches!(rounding, Rounding::Fp8 { .. }) && suits_fp8 && !is_invariant {
            let plan = linear::choose(&product, card)
                .filter(|plan| plan.kernel == Kernel::Batch && tokens <= MAX_OWN_FP8_TOKENS);
            return plan
                .map_or(Route::Fp8, |plan| Route::Cuda(Plan { kernel: Kernel::Fp8, ..plan }));
        }
        if rounding == Rounding::Coarse
            && !is_invariant
            && let Some(plan) = int8::choose(&product, card)
        {
            return Route::Cuda(plan);
        }
        let product =
            Product { half: rounds || product.half && (is_packed || is_aligned), ..product };
        match is_invariant {
            true if !is_packed && !is_plain => Route::DenseCopy,
            true => linear::choose_invariant(&product, card).map_or(Route::DenseCopy, Route::Cuda),
            false if rounds => {
                linear::choose(&product, card).map_or(Route::RoundedToBf16, Route::Cuda)
            }
            false => linear::choose(&product, card).map_or(Route::Gemm, Route::Cuda),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::plan::tests::cards;
    use crate::nn::weight::formats::ggml;

    fn packed([tokens, rows, columns]: [usize; 3], rounding: Rounding, half: bool) -> Operands {
        let encoding = Some(ggml::Q4_K.encoding);
        let product = Product { tokens, rows, columns, matrices: 1, encoding, half, normed: true };
        let (is_plain, is_aligned, has_order, is_invariant) = Default::default();
        Operands { product, rounding, is_plain, is_aligned, has_order, is_invariant }
    }

    #[test]
    fn only_many_tokens_on_hopper_take_fp8() {
        let takes = |sizes| {
            let operands = packed(sizes, Rounding::Fp8 { in_blocks: true }, true);
            cards().iter().filter(|card| matches!(operands.route(card), Route::Fp8)).count()
        };
        let sizes =
            [[1025, 4096, 4096], [1024, 4096, 4096], [1025, 4100, 4096], [1025, 4096, 4160]];
        assert_eq!(sizes.map(takes), [1, 0, 0, 0]);
        let takes_ours = |tokens| {
            let operands = packed([tokens, 4096, 4096], Rounding::Fp8 { in_blocks: true }, true);
            let is_ours = |card: &&Card| {
                matches!(operands.route(card), Route::Cuda(Plan { kernel: Kernel::Fp8, .. }))
            };
            cards().iter().filter(is_ours).count()
        };
        assert_eq!([MIN_FP8_TOKENS - 1, MIN_FP8_TOKENS, 1024, 1025].map(takes_ours), [0, 1, 1, 0]);
    }

    #[test]
    fn an_invariant_product_never_goes_to_cublas() {
        for (card, tokens) in cards().into_iter().flat_map(|card| [1, 40, 5000].map(|n| (card, n)))
        {
            let weights = [Rounding::Never, Rounding::Half, Rounding::Fp8 { in_blocks: false }];
            for (rounding, half) in weights.into_iter().flat_map(|of| [(of, true), (of, false)]) {
                let operands =
                    Operands { is_invariant: true, ..packed([tokens, 4096, 4095], rounding, half) };
                let route = operands.route(&card);
                assert!(
                    !matches!(route, Route::Gemm | Route::Fp8),
                    "{route:?} for {operands:?} on {card:?}"
                );
            }
        }
    }

    #[test]
    fn a_few_tokens_take_their_norm_along_unless_they_are_rounded_from_f32() {
        for card in cards().into_iter().filter(Card::has_mma) {
            let plan = |tokens, half, is_norm_aligned| {
                let operands = packed([tokens, 4096, 4096], Rounding::Half, half);
                let plan = LayerPlan::on_gpu(&[operands], is_norm_aligned, &card);
                [plan.is_fused(), plan.takes_raw_input]
            };
            assert_eq!([plan(1, true, true), plan(8, true, true)], [[true, true]; 2]);
            assert_eq!(
                [plan(1, true, false), plan(9, true, true), plan(1, false, true)],
                [[true, false]; 3]
            );
            assert_eq!([plan(2, false, true), plan(5000, true, true)], [[false, false]; 2]);
        }
    }
}
