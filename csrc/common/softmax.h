// The arithmetic of the merge: from a row's lses, each term's share of the softmax and the new lse.
#pragma once

#include <cmath>

#include "common/elements.h"

namespace cp {

CP_INLINE uint32_t all_bits_if(bool condition) { return 0 - uint32_t(condition); }

// `condition ? a : b`. GCC turns several of those on one condition into branches, and then does not vectorise.
CP_INLINE float choose(bool condition, float a, float b) {
  const uint32_t mask = all_bits_if(condition);
  return bit_cast<float>((bit_cast<uint32_t>(a) & mask) | (bit_cast<uint32_t>(b) & ~mask));
}

// exp(x) for x <= 0. On the host it is a polynomial, since a call to the C library would stop vectorisation.
CP_INLINE float exp_of_negative(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const float r = x - power * 0.693359375f + power * 2.12194440e-4f;  // x - power * ln 2, the first product exact
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const float series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * tail)));
  return choose(x < -87, 0, series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23));
#endif
}

// log(x) for x >= 1 or NaN, likewise.
CP_INLINE float log_of_sum(float x) {
#ifdef __CUDA_ARCH__
  return logf(x);
#else
  const uint32_t exponent = (bit_cast<uint32_t>(x) - bit_cast<uint32_t>(0.70710678f)) >> 23;
  const float m = bit_cast<float>(bit_cast<uint32_t>(x) - (exponent << 23));  // from sqrt(1/2) to sqrt(2)
  const float s = (m - 1) / (m + 1), z = s * s, power = float(int32_t(exponent));
  const float series = 2 * s * (1 + z * (1.0f / 3 + z * (1.0f / 5 + z * (1.0f / 7 + z * (1.0f / 9)))));  // 2 atanh(s)
  return choose(x == x, series - power * 2.12194440e-4f + power * 0.693359375f, x);
#endif
}

// It may drop a NaN, which still reaches the row's sum through that term's weight.
CP_INLINE float larger(float a, float b) { return a > b ? a : b; }

// A term's weight before the division by the row's sum. The largest has 1 even if it is infinite.
CP_INLINE float relative_weight(float lse, float row_max) {
  return exp_of_negative(choose(lse == row_max, 0, lse - row_max));
}

// Such a term is left out of the sum: a weight of 0 would not remove its NaN.
CP_INLINE bool is_empty(float lse) { return lse == -INFINITY; }

}  // namespace cp
