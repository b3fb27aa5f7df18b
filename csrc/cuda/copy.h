// Pack, unpack and dense on a GPU: what one thread does.
#pragma once

#include <type_traits>

#include "common/copy.h"
#include "cuda/launch.h"

namespace cp {

struct CopyTiles {
  static constexpr int kUnits = kTileUnits / kThreads;
  static constexpr int kMinBlocks = 0;
  CopyArgs args;

  int64_t blocks() const { return args.tiles; }

  CP_INLINE void operator()(int64_t tile, int thread) const {
    const CopyJob job = find_job(args, tile);
    const uint32_t first = uint32_t(tile - job.first_tile) * kTileUnits + thread, end = uint32_t(job.units);
    with_units(args, job, [&](auto* source, auto* target) {
      // All loads come before any store, so that they are in flight together.
      std::remove_pointer_t<decltype(source)> units[kUnits] = {};
      int64_t offsets[kUnits];
      for (int i = 0; i < kUnits; ++i) {
        const UnitIndex index = locate_unit(job, first + i * kThreads);
        offsets[i] = index.offset(job.target);
        if (first + i * kThreads < end) units[i] = source[index.offset(job.source)];
      }
      for (int i = 0; i < kUnits; ++i)
        if (first + i * kThreads < end) target[offsets[i]] = units[i];
    });
  }
};

}  // namespace cp
