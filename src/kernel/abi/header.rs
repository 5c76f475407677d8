//! Spells the parameters and tilings in C++.

use super::*;

/// The C++ spelling of a field's type.
pub trait CType {
    fn c_name() -> String;
}

macro_rules! c_types {
    ($($rust:ty => $c:literal),*) => {$(
        impl CType for $rust {
            fn c_name() -> String {
                $c.into()
            }
        }
    )*};
}
c_types!(u32 => "uint32_t", i32 => "int32_t", u64 => "uint64_t", f32 => "float");
c_types!(TensorMap => "TensorMap");

impl<T: CType, const N: usize> CType for [T; N] {
    fn c_name() -> String {
        format!("Array<{}, {N}>", T::c_name())
    }
}

macro_rules! shared_constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*

        pub fn c_constants() -> String {
            [$(format!("constexpr int {} = {};\n", stringify!($name), $name)),*].concat()
        }
    };
}

macro_rules! shared_structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }
            impl CType for $name {
                fn c_name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        pub fn c_structs() -> String {
            let mut text = String::new();
            $(
                let name = stringify!($name);
                text += &format!("struct {name} {{\n");
                $(text += &format!("  {} {};\n", <$type>::c_name(), stringify!($field));)*
                text += &format!("}};\nstatic_assert(sizeof({name}) == {});\n", size_of::<$name>());
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    text += &format!("static_assert(offsetof({name}, {field}) == {offset});\n");
                )*
            )*
            text
        }
    };
}

/// `NAME_TILINGS(X)` expands to `X(index, type)` for each tiling.
fn c_tilings(name: &str, tilings: &[Tiling]) -> String {
    let calls = tilings.iter().enumerate().map(|(index, tiling)| {
        let Tiling { key_dim, value_dim, rows, keys, threads, stages, shared_bytes } = tiling;
        format!(
            " X({index}, \
             Tiling<{key_dim}, {value_dim}, {rows}, {keys}, {threads}, {stages}, {shared_bytes}>)"
        )
    });
    format!("#define {name}_TILINGS(X){}\n", calls.collect::<String>())
}

const C_PRELUDE: &str = "\
// Generated from src/kernel/abi/.
#pragma once
#include <cstddef>
#include <cstdint>
template <class T, int N> struct Array {
  T items[N];
  __device__ const T &operator[](int i) const { return items[i]; }
};
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};
template <int DK, int DV, int M, int N, int T, int S, int B> struct Tiling {
  static constexpr int KEY_DIM = DK, VALUE_DIM = DV, ROWS = M, KEYS = N;
  static constexpr int THREADS = T, STAGES = S, SHARED_BYTES = B;
};
";

const C_SEQUEL: &str = "// Generated from src/kernel/abi/.\n#pragma once\n#include \"abi.cuh\"\n";

/// Each generated header's name and text. They are apart so that a change rebuilds fewer kernels.
pub fn c_headers() -> [(&'static str, String); 5] {
    let sequel = |constants: String, structs: String| [C_SEQUEL, &constants, &structs].concat();
    let of_experts = format!("#include \"abi_linear.cuh\"\n{}", experts::c_constants());
    [
        ("abi.cuh", c_common()),
        ("abi_linear.cuh", c_linear()),
        ("abi_experts.cuh", sequel(of_experts, experts::c_structs())),
        ("abi_recurrent.cuh", sequel(recurrent::c_constants(), recurrent::c_structs())),
        ("abi_amend.cuh", sequel(amend::c_constants(), amend::c_structs())),
    ]
}

fn c_linear() -> String {
    let codes = encoding::Codes::ALL.map(|codes| format!(" X({codes:?})")).concat();
    let whole_codes = codes.replace(" X(Fp8)", "");
    let each = |tokens| format!(" X(__VA_ARGS__, {tokens})");
    let (widths, mapped) =
        (linear::BATCH_TOKENS.map(each).concat(), linear::MAPPED_TOKENS.map(each).concat());
    let words = encoding::CODEBOOKS.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    let words: String = words.map(|word| format!("{word:#x},")).collect();
    let numbers = encoding::Number::ALL.map(|number| format!("{number:?} = {},", number as u32));
    [
        C_SEQUEL.into(),
        linear::c_constants(),
        linear::c_structs(),
        format!("enum class Number {{ {} }};\n", numbers.concat()),
        format!("#define EACH_CODES(X){codes}\n#define EACH_BATCH_TOKENS(X, ...){widths}\n"),
        format!("#define EACH_WHOLE_CODES(X){whole_codes}\n"),
        format!("#define EACH_MAPPED_TOKENS(X, ...){mapped}\n"),
        format!("static __device__ const __align__(16) uint64_t CODEBOOKS[] = {{{words}}};\n"),
    ]
    .concat()
}

fn c_common() -> String {
    [
        C_PRELUDE.into(),
        c_constants(),
        c_structs(),
        c_tilings("DECODE", DECODE),
        c_tilings("QKV_DECODE", QKV_DECODE),
        c_tilings("ORDERED", ORDERED),
        c_tilings("HOPPER_ORDERED", HOPPER_ORDERED),
        c_tilings("LATENT", LATENT),
        c_tilings("PREFILL", PREFILL),
        c_tilings("HOPPER_PREFILL", HOPPER_PREFILL),
        c_tilings("HOPPER_LATENT", HOPPER_LATENT),
        c_tilings("GENERAL", GENERAL),
    ]
    .concat()
}
