// Reading a mask, which has either addends or bytes that are zero where a key is hidden.
#pragma once
#include "common/numeric.cuh"

template <class Body> DEVICE void with_mask_dtype(uint32_t dtype, Body body) {
  if (dtype == DTYPE_U8)
    body(uint8_t{});
  else
    with_dtype(dtype, body);
}

template <class T> DEVICE float mask_addend(T element) { return to_f32(element); }
DEVICE float mask_addend(uint8_t is_visible) { return is_visible ? 0.f : -INFINITY; }

DEVICE float load_mask_addend(Address address, uint32_t dtype) {
  return dtype == DTYPE_U8 ? mask_addend(global<uint8_t>(address)) : load_as_f32(address, dtype);
}
