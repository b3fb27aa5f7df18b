// The element types and their conversions to and from fp32, which round to nearest even.
// On the host they are plain arithmetic, which compilers vectorise with no special instructions.
#pragma once

#include <cstdint>
#include <cstring>

#include "api.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define CP_INLINE __host__ __device__ __forceinline__
#else
#define CP_INLINE inline __attribute__((always_inline))
#endif

namespace cp {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// The widest load or store of a GPU thread.
struct alignas(16) Bytes16 {
  uint32_t words[4];
};

template <typename To, typename From>
CP_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

CP_INLINE float widen(float x) { return x; }

CP_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t(x) << 16); }

CP_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(uint16_t(x)));
#else
  const int32_t magnitude = int32_t(x) & 0x7fff;
  const int32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
  const int32_t subnormal = bit_cast<int32_t>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>(uint32_t(magnitude < 0x400 ? subnormal : normal) | (uint32_t(x) & 0x8000) << 16);
#endif
}

// Drops the low `kBits` bits, rounding to nearest even.
template <int kBits>
CP_INLINE uint32_t round_off(uint32_t bits) {
  return (bits + (1u << (kBits - 1)) - 1 + (bits >> kBits & 1)) >> kBits;
}

CP_INLINE void narrow(float x, float& result) { result = x; }

CP_INLINE void narrow(float x, BFloat16& result) {
#ifdef __CUDA_ARCH__
  result = BFloat16(__bfloat16_as_ushort(__float2bfloat16_rn(x)));
#else
  result = BFloat16(x == x ? round_off<16>(bit_cast<uint32_t>(x)) : 0x7fc0);
#endif
}

CP_INLINE void narrow(float x, Float16& result) {
#ifdef __CUDA_ARCH__
  result = Float16(__half_as_ushort(__float2half_rn(x)));
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const float magnitude = bit_cast<float>(bits & 0x7fffffff);
  const uint32_t normal = round_off<13>(bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23));
  // The floats from 0.5 to 1 are spaced as fp16's subnormals are, so this addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
  const uint32_t beyond = x == x ? 0x7c00 : 0x7e00;
  result = Float16((magnitude < 0x1p16f ? finite : beyond) | (bits >> 16 & 0x8000));
#endif
}

// Calls `function` with the tensor's data as a pointer to its element type.
template <typename Function>
CP_INLINE void with_elements(const Tensor& tensor, Function function) {
  switch (tensor.dtype) {
    case Dtype::kFloat32: return function(static_cast<float*>(tensor.data));
    case Dtype::kFloat16: return function(static_cast<Float16*>(tensor.data));
    case Dtype::kBFloat16: return function(static_cast<BFloat16*>(tensor.data));
  }
}

}  // namespace cp
