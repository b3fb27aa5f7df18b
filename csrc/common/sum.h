// The indexing of merge and accumulate. Both are a sum of several tensors, weighted row by row.
#pragma once

#include "common/elements.h"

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

CP_INLINE float& lse_at(const Lse& lse, Row row) { return lse.data[row.offset(lse.strides)]; }

}  // namespace cp
