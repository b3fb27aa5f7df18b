// The indexing of merge and accumulate. Both are a sum of two tensors, weighted row by row.
#pragma once

#include "common/elements.h"
#include "common/softmax.h"

namespace cp {

struct Row {
  int64_t batch, token, head;

  CP_INLINE int64_t offset(const int64_t* strides) const {
    return batch * strides[0] + token * strides[1] + head * strides[2];
  }
};

CP_INLINE int64_t row_count(const AccumulateArgs& args) { return args.batch * args.tokens * args.heads; }

CP_INLINE Row locate_row(const AccumulateArgs& args, uint64_t row) {
  const uint64_t token = row / args.heads, batch = token / args.tokens;
  return {int64_t(batch), int64_t(token - batch * args.tokens), int64_t(row - token * args.heads)};
}

struct PlainSum {
  CP_INLINE float operator()(float total, float block) const { return total + block; }
};

CP_INLINE float& lse_at(const Lse& lse, Row row) { return lse.data[row.offset(lse.strides)]; }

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
