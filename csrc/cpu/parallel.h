// Threads. They are OpenMP's, so they are the very ones that torch keeps waiting, and the two never compete.
#pragma once

#include <algorithm>
#include <cstdint>

namespace cp {

// Calls `function(begin, end)` on consecutive shares of [0, count), each of at least `grain` items.
template <typename Function>
void parallel_for(int64_t count, int64_t grain, int threads, Function function) {
  if (count == 0) return;
  const int64_t shares = std::min<int64_t>(count / std::max<int64_t>(grain, 1), threads);
  if (shares <= 1) return function(0, count);
  // All threads join even if some get no share: GNU OpenMP ends those that a smaller team leaves out.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) function(count * share / shares, count * (share + 1) / shares);
}

}  // namespace cp
