// The arithmetic of the merge: from two lses, each side's share of the softmax and the new lse.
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

// log(1 + x) for x from 0 to 1, likewise.
CP_INLINE float log1p_of_fraction(float x) {
#ifdef __CUDA_ARCH__
  return logf(1 + x);
#else
  const float s = x / (2 + x), z = s * s;  // the series of 2 atanh(s)
  const float tail = 1.0f / 7 + z * (1.0f / 9 + z * (1.0f / 11 + z * (1.0f / 13)));
  return 2 * s * (1 + z * (1.0f / 3 + z * (1.0f / 5 + z * tail)));
#endif
}

// One side's term of the merged output.
struct Share {
  float weight;
  uint32_t kept;  // all bits, or none for an empty side: a weight of 0 would not remove its NaN

  CP_INLINE float of(float x) const { return bit_cast<float>(bit_cast<uint32_t>(x) & kept) * weight; }
};

struct SoftmaxSum {
  Share share, block_share;

  CP_INLINE float operator()(float out, float block_out) const { return share.of(out) + block_share.of(block_out); }
};

CP_INLINE SoftmaxSum softmax_sum(float lse, float block_lse, float& new_lse) {
  const bool leads = lse >= block_lse;
  const float high = choose(leads, lse, block_lse), low = choose(leads, block_lse, lse);
  // Of the lesser side to the greater. Two empty sides give 0, and a NaN stays one.
  const float ratio = exp_of_negative(low - choose(high == -INFINITY, 0, high));
  const float greater = 1 / (1 + ratio), lesser = ratio * greater;
  new_lse = high + log1p_of_fraction(ratio);
  return {{choose(leads, greater, lesser), all_bits_if(lse != -INFINITY)},
          {choose(leads, lesser, greater), all_bits_if(block_lse != -INFINITY)}};
}

}  // namespace cp
