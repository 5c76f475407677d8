// Packs: N neighbouring elements that move in one access.
#pragma once
#include "common/numeric.cuh"

template <class T> constexpr int WIDE = PACK_BYTES / sizeof(T);

template <class T, int N> struct Pack {
  static constexpr int BYTES = N * sizeof(T);
  // Whole registers where possible: an array of halves would take one register each.
  static constexpr bool PAIRED = sizeof(T) == 2 && N > 1;
  using Word = std::conditional_t<PAIRED, uint32_t, T>;
  static constexpr int WORDS = BYTES / sizeof(Word);

  alignas(BYTES < PACK_BYTES ? BYTES : PACK_BYTES) Word words[WORDS];

  static DEVICE Pack load(Address address) {
    Pack pack;
    if constexpr (BYTES < PACK_BYTES) pack = global<Pack>(address);
    UNROLL for (int i = 0; i < BYTES / PACK_BYTES; ++i) {
      reinterpret_cast<uint4 *>(&pack)[i] = load_16_bytes(address + i * PACK_BYTES);
    }
    return pack;
  }

  // For data that is read once: it leaves the L1 cache to what is read again.
  static DEVICE Pack stream(Address address) {
    if constexpr (BYTES != PACK_BYTES) {
      return load(address);
    } else {
      Pack pack;
      reinterpret_cast<uint4 &>(pack) = stream_16_bytes(address);
      return pack;
    }
  }

  DEVICE void store(Address address) const {
    if constexpr (BYTES < PACK_BYTES) global<Pack>(address) = *this;
    UNROLL for (int i = 0; i < BYTES / PACK_BYTES; ++i) {
      store_16_bytes(address + i * PACK_BYTES, reinterpret_cast<const uint4 *>(this)[i]);
    }
  }

  DEVICE float operator[](int i) const {
    if constexpr (PAIRED) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return to_f32(words[i]);
    }
  }

  // Makes the compiler unpack the words again from here on, not hold twice as many floats.
  DEVICE void forget_unpacked() {
    if constexpr (PAIRED) {
      UNROLL for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(words[i]));
    }
  }

  // The pack whose element i is `value(i)`, rounded.
  template <class Value> static DEVICE Pack of(Value value) {
    Pack pack;
    UNROLL for (int i = 0; i < WORDS; ++i) {
      if constexpr (PAIRED)
        pack.words[i] = pack_pair<T>(value(2 * i), value(2 * i + 1));
      else
        pack.words[i] = from_f32<T>(value(i));
    }
    return pack;
  }
};

// Bytes from one pack of a row to the next. Wide packs exist only in rows without gaps.
template <class T, int N> DEVICE uint64_t pack_stride(uint64_t element_stride) {
  return N > 1 ? N * sizeof(T) : element_stride;
}

// Defines the kernels NAME_{f32,f16,bf16}_{wide,scalar}, which call NAME<T, N>(params).
#define PACKED_KERNEL(NAME, PARAMS, THREADS, T, SUFFIX, N)                                         \
  extern "C" __global__ void __launch_bounds__(THREADS)                                            \
      NAME##_##T##_##SUFFIX(const __grid_constant__ PARAMS params) {                               \
    NAME<T, N>(params);                                                                            \
  }
#define PACKED_KERNELS_OF(NAME, PARAMS, THREADS, T)                                                \
  PACKED_KERNEL(NAME, PARAMS, THREADS, T, wide, WIDE<T>)                                           \
  PACKED_KERNEL(NAME, PARAMS, THREADS, T, scalar, 1)
#define PACKED_KERNELS(NAME, PARAMS, THREADS)                                                      \
  PACKED_KERNELS_OF(NAME, PARAMS, THREADS, f32)                                                    \
  PACKED_KERNELS_OF(NAME, PARAMS, THREADS, f16)                                                    \
  PACKED_KERNELS_OF(NAME, PARAMS, THREADS, bf16)
