// Pack, unpack and dense on the CPU.
#include "common/copy.h"

#include "cpu/parallel.h"

namespace cp {
namespace {

constexpr int64_t kGrainTiles = 16;  // less than this is not worth waking a thread

template <typename Unit>
void copy_units(const CopyJob& job, const Unit* sources, Unit* targets, int64_t begin, int64_t end) {
  const int64_t source_step = job.source.strides[3], target_step = job.target.strides[3];
  while (begin < end) {
    const UnitIndex index = locate_unit(job, uint32_t(begin));
    const int64_t run = std::min(end - begin, job.inner_sizes[2] - index.axes[3]);
    const Unit* source = sources + index.offset(job.source);
    Unit* target = targets + index.offset(job.target);
    if (source_step == 1 && target_step == 1) {
      memcpy(target, source, run * sizeof(Unit));
    } else {
      for (int64_t i = 0; i < run; ++i) target[i * target_step] = source[i * source_step];
    }
    begin += run;
  }
}

void copy_tiles(const CopyArgs& args, int64_t begin, int64_t end) {
  const CopyJob* last = args.jobs + args.job_count;
  for (const CopyJob* job = &find_job(args, begin); job < last && job->first_tile < end; ++job) {
    const int64_t first_unit = std::max<int64_t>(begin - job->first_tile, 0) * kTileUnits;
    const int64_t end_unit = std::min((end - job->first_tile) * kTileUnits, job->units);
    with_units(args, *job, [&](auto* source, auto* target) { copy_units(*job, source, target, first_unit, end_unit); });
  }
}

}  // namespace
}  // namespace cp

const char* cp_copy(const cp::CopyArgs* args, int threads, void*) {
  cp::parallel_for(args->tiles, cp::kGrainTiles, threads,
                   [&](int64_t begin, int64_t end) { cp::copy_tiles(*args, begin, end); });
  return nullptr;
}
