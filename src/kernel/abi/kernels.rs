//! Every kernel's name, module and parameter struct.

use super::amend::AmendParams;
use super::experts::{
    ChosenParams, CombineParams, ExpertGateParams, GatherRowsParams, RouteParams, SortParams,
};
use super::linear::{
    BatchParams, Fp8Params, GatherParams, HopperBatchParams, Int8TokensParams, LinearParams,
    UnpackParams,
};
use super::params::*;
use super::recurrent::{ConvParams, DeltaParams};
use std::marker::PhantomData;

/// The kernels of one module whose names begin with `stem`. Each takes one argument, a `P`.
#[derive(Clone, Copy, Debug)]
pub struct Kernels<P> {
    pub module: &'static str,
    pub stem: &'static str,
    params: PhantomData<P>,
}

macro_rules! kernels {
    ($($name:ident: $params:ty = $module:literal, $stem:literal;)*) => {
        $(pub const $name: Kernels<$params> =
            Kernels { module: $module, stem: $stem, params: PhantomData };)*

        /// Modules, stems and the sizes of their parameters. `build.rs` holds the PTX against them.
        pub const ALL: &[(&str, &str, usize)] = &[$(($module, $stem, size_of::<$params>())),*];
    };
}

kernels! {
    ACTIVATION: ActivationParams = "activation", "activation";
    RMS_NORM: NormParams = "norm", "rms_norm";
    ADD_RMS_NORM: NormParams = "norm", "add_rms_norm";
    RMS_NORM_ADD: NormParams = "norm", "rms_norm_add";
    LAYER_NORM: NormParams = "norm", "layer_norm";
    ADD_LAYER_NORM: NormParams = "norm", "add_layer_norm";
    ADA_LAYER_NORM: AdaLayerNormParams = "ada_layer_norm", "ada_layer_norm";
    GROUP_NORM: GroupNormParams = "group_norm", "group_norm";
    QKV: QkvParams = "qkv", "qkv";
    ROPE: RopeParams = "rope", "rope";
    SOFTMAX: SoftmaxParams = "softmax", "softmax";
    SUMMARIZE: SampleParams = "sample", "summarize";
    CHOOSE: SampleParams = "sample", "choose";
    ACCEPT: SampleParams = "sample", "accept";
    AMEND: AmendParams = "amend", "amend";

    GENERAL_ATTENTION: AttentionParams = "general", "general";
    WIDEN: WidenParams = "widen", "widen";
    MERGE: AttentionParams = "merge", "merge";
    DECODE: AttentionParams = "decode", "decode";
    ORDERED: AttentionParams = "ordered", "ordered";
    LATENT: AttentionParams = "latent", "latent";
    PREFILL: AttentionParams = "prefill", "prefill";
    QKV_DECODE: QkvDecodeParams = "qkv_decode", "qkv_decode";
    HOPPER_LATENT: HopperParams = "hopper_latent", "hopper_latent";
    HOPPER_PREFILL: HopperParams = "hopper_prefill", "hopper_prefill";

    CONV: ConvParams = "conv", "conv";
    DELTA_RECURRENT: DeltaParams = "delta_recurrent", "delta_recurrent";
    DELTA_SOLVE: DeltaParams = "delta_solve", "delta_solve";
    DELTA_CARRY: DeltaParams = "delta_carry", "delta_carry";
    HOPPER_CARRY: DeltaParams = "hopper_carry", "hopper_carry";

    ROUTE: RouteParams = "route", "route";
    SORT_PAIRS: SortParams = "pairs", "sort_pairs";
    GATHER_ROWS: GatherRowsParams = "pairs", "gather_rows";
    EXPERT_GATE: ExpertGateParams = "pairs", "expert_gate";
    COMBINE: CombineParams = "pairs", "combine";

    VECTOR: LinearParams = "vector", "vector";
    FEW_WHOLE: LinearParams = "few_whole", "few_whole";
    FEW_CHOSEN: ChosenParams = "few_chosen", "few_chosen";
    CHAINED: LinearParams = "chained", "chained";
    BATCH: LinearParams = "batch", "batch";
    HOPPER_BATCH: HopperBatchParams = "hopper_batch", "hopper_batch";
    CHOSEN_VECTOR: ChosenParams = "chosen_vector", "chosen";
    PACKED_VECTOR: LinearParams = "packed_vector", "vector";
    PACKED_GENERAL: LinearParams = "packed_general", "packed_general";
    DENSE_GENERAL: LinearParams = "dense_general", "dense_general";
    PACKED_BATCH_F16: BatchParams = "packed_batch_f16", "batch_f16";
    PACKED_BATCH_BF16: BatchParams = "packed_batch_bf16", "batch_bf16";
    INT8_TOKENS: Int8TokensParams = "int8_tokens", "int8_tokens";
    INT8_BATCH: LinearParams = "int8_batch", "int8_batch";
    JOIN: LinearParams = "join", "join";
    UNPACK: UnpackParams = "unpack", "unpack";
    GATHER_COLUMNS: GatherParams = "gather", "gather_columns";
    HOPPER_FP8: BatchParams = "hopper_fp8", "hopper_fp8";
    FP8_TOKENS: Fp8Params = "fp8_operands", "fp8_tokens";
    FP8_WEIGHT: Fp8Params = "fp8_operands", "fp8_weight";
}
