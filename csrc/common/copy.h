// The indexing of the copy jobs, which do pack, unpack and dense.
#pragma once

#include "common/elements.h"

namespace cp {

// The last job that starts at or before the tile.
CP_INLINE const CopyJob& find_job(const CopyArgs& args, int64_t tile) {
  int low = 0, high = int(args.job_count);
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (args.jobs[middle].first_tile <= tile ? low : high) = middle;
  }
  return args.jobs[low];
}

struct UnitIndex {
  uint32_t axes[4];

  CP_INLINE int64_t offset(const CopySide& side) const {
    return axes[0] * side.strides[0] + axes[1] * side.strides[1] + axes[2] * side.strides[2] +
           axes[3] * side.strides[3];
  }
};

CP_INLINE UnitIndex locate_unit(const CopyJob& job, uint32_t unit) {
  const uint32_t size_1 = job.inner_sizes[0], size_2 = job.inner_sizes[1], size_3 = job.inner_sizes[2];
  const uint32_t row = unit / size_3, plane = row / size_2, outer = plane / size_1;
  return {{outer, plane - outer * size_1, row - plane * size_2, unit - row * size_3}};
}

// Calls `function(source, target)` with the starts of the job's arrays as pointers to its units.
template <typename Function>
CP_INLINE void with_units(const CopyArgs& args, const CopyJob& job, Function function) {
  void* source = args.addresses[job.source.slot] + job.source.offset;
  void* target = args.addresses[job.target.slot] + job.target.offset;
  switch (job.width) {
    case 16: return function(static_cast<Bytes16*>(source), static_cast<Bytes16*>(target));
    case 8: return function(static_cast<uint64_t*>(source), static_cast<uint64_t*>(target));
    case 4: return function(static_cast<uint32_t*>(source), static_cast<uint32_t*>(target));
    case 2: return function(static_cast<uint16_t*>(source), static_cast<uint16_t*>(target));
    default: return function(static_cast<uint8_t*>(source), static_cast<uint8_t*>(target));
  }
}

}  // namespace cp
