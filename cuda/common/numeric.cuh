// Element types, conversions and the fast transcendental functions.
#pragma once
#include "abi.cuh"

#include <cfloat>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using f32 = float;
using f16 = __half;
using bf16 = __nv_bfloat16;

using Address = uint64_t;

// Element `index` of the array at `address` in global memory. __cvta_global_to_generic would name
// the address space more firmly, but inside a loop it can hang nvcc 13.0.
template <class T> DEVICE T &global(Address address, uint64_t index = 0) {
  T *const pointer = reinterpret_cast<T *>(address + index * sizeof(T));
  __builtin_assume(__isGlobal(pointer));
  return *pointer;
}

DEVICE uint4 load_16_bytes(Address address) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// For what is read once, and would only push something useful out of the L1 cache.
DEVICE uint4 stream_16_bytes(Address address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

DEVICE void store_16_bytes(Address address, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w));
}

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float F16_MAX = 65504.f;

template <class T> DEVICE float to_f32(T x) {
  if constexpr (std::is_same_v<T, f16>)
    return __half2float(x);
  else if constexpr (std::is_same_v<T, bf16>)
    return __bfloat162float(x);
  else
    return x;
}

template <class T> DEVICE T from_f32(float x) {
  if constexpr (std::is_same_v<T, f16>)
    return __float2half_rn(x);
  else if constexpr (std::is_same_v<T, bf16>)
    return __float2bfloat16_rn(x);
  else
    return x;
}

template <class T> DEVICE float rounded_to(float x) { return to_f32(from_f32<T>(x)); }

// Two half-precision values in one register, `low` at the lower address.
template <class T> DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, f16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t &>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t &>(pair);
  }
}

template <class T> DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, f16>)
    return __half22float2(reinterpret_cast<__half2 &>(pair));
  else
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// Keeps a finite value finite in f16. Infinities and NaN pass through.
DEVICE float saturate_f16(float x) { return isfinite(x) ? fminf(fmaxf(x, -F16_MAX), F16_MAX) : x; }

template <class T>
constexpr uint32_t dtype_of = std::is_same_v<T, f32>   ? DTYPE_F32
                              : std::is_same_v<T, f16> ? DTYPE_F16
                                                       : DTYPE_BF16;

// Calls `body` with a value of the element type that `dtype` names.
template <class Body> DEVICE void with_dtype(uint32_t dtype, Body body) {
  if (dtype == DTYPE_F32)
    body(f32{});
  else if (dtype == DTYPE_F16)
    body(f16{});
  else
    body(bf16{});
}

// (a & mask) ^ b, which the compiler would make two instructions when both are constants.
DEVICE uint32_t and_xor(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// __byte_perm, but a selector's top bit counts: it fills the byte with the chosen one's top bit.
DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// With a branch on the dtype, each of several loads would wait for the one before.
DEVICE float load_as_f32(Address address, uint32_t dtype) {
  uint32_t bits = 0;
  asm volatile("{\n.reg .pred wide;\nsetp.eq.u32 wide, %2, %3;\n"
               "@wide ld.global.u32 %0, [%1];\n@!wide ld.global.u16 %0, [%1];\n}"
               : "+r"(bits)
               : "l"(address), "r"(dtype), "n"(DTYPE_F32));
  const float other = __uint_as_float(bits << (dtype == DTYPE_BF16 ? 16 : 0));
  return dtype == DTYPE_F16 ? unpack_pair<f16>(bits).x : other;
}

// `exponent` must be from -126 to 127.
DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

DEVICE float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + fast_exp(-x)); }

DEVICE float silu(float x) { return x * sigmoid(x); }

// The hardware's tanh has 11 good bits, too few once a soft cap of 50 multiplies it.
DEVICE float fast_tanh(float x) { return 2.f * sigmoid(2.f * x) - 1.f; }
