// Choices that must stay as they are written. A branch that only some lanes take stops the compiler
// from keeping a loop's counters in uniform registers.
#pragma once
#include "common/numeric.cuh"

// Makes the compiler compute a value here and keep it in a register, instead of recomputing it at
// each use.
DEVICE void hold(uint32_t &value) { asm volatile("" : "+r"(value)); }

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The same, and the compiler may not hoist it out of a loop.
DEVICE uint32_t zero_unless_equal(uint32_t value, int a, int b) {
  asm volatile("{\n.reg .pred equal;\nsetp.eq.s32 equal, %1, %2;\nselp.b32 %0, %0, 0, equal;\n}"
               : "+r"(value)
               : "r"(a), "r"(b));
  return value;
}

// Adds to a float in shared memory.
DEVICE void add_if(bool wanted, uint32_t at, float term) {
  asm volatile("{\n.reg .pred wanted;\n.reg .f32 sum;\nsetp.ne.u32 wanted, %0, 0;\n"
               "mov.f32 sum, 0f00000000;\n@wanted ld.shared.f32 sum, [%1];\n"
               "add.f32 sum, sum, %2;\n@wanted st.shared.f32 [%1], sum;\n}" ::"r"(uint32_t(wanted)),
               "r"(at), "f"(term)
               : "memory");
}

// Four floats in shared memory, or zeros.
DEVICE float4 load_if(bool wanted, uint32_t at) {
  float4 v = {};
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %4, 0;\n"
               "@wanted ld.shared.v4.f32 {%0, %1, %2, %3}, [%5];\n}"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
               : "r"(uint32_t(wanted)), "r"(at)
               : "memory");
  return v;
}

DEVICE void store_if(bool wanted, uint32_t at, float4 v) {
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %4, 0;\n"
               "@wanted st.shared.v4.f32 [%5], {%0, %1, %2, %3};\n}" ::"f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w), "r"(uint32_t(wanted)), "r"(at)
               : "memory");
}

// The same pointer into shared memory, kept in a register. On Hopper the compiler would make it
// again at each use, from a special register that is slow to read. The whole warp must call this.
template <class T> DEVICE T *held(T *shared) {
  const uint32_t address = __shfl_sync(~0u, uint32_t(__cvta_generic_to_shared(shared)), 0);
  return static_cast<T *>(__cvta_shared_to_generic(address));
}
