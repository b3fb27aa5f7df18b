// The arithmetic and indexing of merge and accumulate. Both are a sum of two tensors, weighted row by row.
#pragma once

#include <cmath>

#include "common/elements.h"

namespace cp {

struct Row {
  int64_t batch, token, head;

  CP_INLINE int64_t offset(const int64_t* strides) const {
    return batch * strides[0] + token * strides[1] + head * strides[2];
  }
};

CP_INLINE const AccumulateArgs& terms(const AccumulateArgs& args) { return args; }
CP_INLINE const AccumulateArgs& terms(const MergeArgs& args) { return args.outs; }

CP_INLINE int64_t row_count(const AccumulateArgs& args) { return args.batch * args.tokens * args.heads; }

CP_INLINE Row locate_row(const AccumulateArgs& args, uint64_t row) {
  const uint64_t token = row / args.heads, batch = token / args.tokens;
  return {int64_t(batch), int64_t(token - batch * args.tokens), int64_t(row - token * args.heads)};
}

struct PlainSum {
  CP_INLINE float operator()(float total, float block) const { return total + block; }
};

struct SoftmaxSum {
  float weight, block_weight;
  uint32_t kept, block_kept;  // all bits, or none for an empty side: a weight of 0 would not remove its NaN

  static CP_INLINE float keep(float x, uint32_t bits) { return bit_cast<float>(bit_cast<uint32_t>(x) & bits); }

  CP_INLINE float operator()(float out, float block_out) const {
    return keep(out, kept) * weight + keep(block_out, block_kept) * block_weight;
  }
};

// How to add the elements of one row. Of the threads that share a row, only its `owner` writes the new lse.
CP_INLINE PlainSum start_row(const AccumulateArgs&, Row, bool /*owner*/) { return {}; }

CP_INLINE SoftmaxSum start_row(const MergeArgs& args, Row row, bool owner) {
  const float lse = args.lse.data[row.offset(args.lse.strides)];
  const float block_lse = args.block_lse.data[row.offset(args.block_lse.strides)];
  const bool empty = lse == -INFINITY, block_empty = block_lse == -INFINITY, leads = lse >= block_lse;
  const float ratio = empty && block_empty ? 0.0f : expf(-fabsf(lse - block_lse));  // of the lesser side to the greater
  if (owner) args.new_lse.data[row.offset(args.new_lse.strides)] = (leads ? lse : block_lse) + logf(1 + ratio);
  const float greater = 1 / (1 + ratio), lesser = ratio * greater;
  return {leads ? greater : lesser, leads ? lesser : greater, empty ? 0 : ~0u, block_empty ? 0 : ~0u};
}

// One element, at any strides.
template <typename Sum>
CP_INLINE void sum_element(const AccumulateArgs& tensors, Row row, int64_t column, Sum sum) {
  const auto at = [&](const Tensor& tensor) { return row.offset(tensor.strides) + column * tensor.strides[3]; };
  float total = 0, block = 0;
  with_elements(tensors.total, [&](auto* data) { total = widen(data[at(tensors.total)]); });
  with_elements(tensors.block, [&](auto* data) { block = widen(data[at(tensors.block)]); });
  with_elements(tensors.result, [&](auto* data) { narrow(sum(total, block), data[at(tensors.result)]); });
}

}  // namespace cp
