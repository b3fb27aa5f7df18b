// Merge and accumulate on the CPU.
#include "common/sum.h"

#include "cpu/parallel.h"

namespace cp {
namespace {

constexpr int64_t kGrainElements = 32768;  // less than this is not worth waking a thread

template <typename Sum>
using RowKernel = void (*)(const AccumulateArgs&, Row, Sum);

template <typename Sum, typename Total, typename Block, typename Result>
CP_INLINE void sum_dense_row(const AccumulateArgs& tensors, Row row, Sum sum) {
  const auto* total = static_cast<Total*>(tensors.total.data) + row.offset(tensors.total.strides);
  const auto* block = static_cast<Block*>(tensors.block.data) + row.offset(tensors.block.strides);
  auto* result = static_cast<Result*>(tensors.result.data) + row.offset(tensors.result.strides);
  const int64_t dim = tensors.dim;
#pragma omp simd simdlen(16)
  for (int64_t i = 0; i < dim; ++i) narrow(sum(widen(total[i]), widen(block[i])), result[i]);
}

#ifdef __x86_64__
template <typename Sum, typename... Elements>
__attribute__((target("avx2,fma"))) void sum_dense_row_avx2(const AccumulateArgs& tensors, Row row, Sum sum) {
  sum_dense_row<Sum, Elements...>(tensors, row, sum);
}
#endif

// The instruction set is chosen at run time, so that one build is safe and fast on every machine of a cluster.
template <typename Sum, typename... Elements>
RowKernel<Sum> dense_kernel(Elements*...) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return sum_dense_row_avx2<Sum, Elements...>;
#endif
  return sum_dense_row<Sum, Elements...>;
}

template <typename Sum>
void sum_strided_row(const AccumulateArgs& tensors, Row row, Sum sum) {
  for (int64_t column = 0; column < tensors.dim; ++column) sum_element(tensors, row, column, sum);
}

template <typename Sum>
RowKernel<Sum> choose_kernel(const AccumulateArgs& tensors) {
  RowKernel<Sum> kernel = sum_strided_row<Sum>;
  if (tensors.total.strides[3] != 1 || tensors.block.strides[3] != 1 || tensors.result.strides[3] != 1) return kernel;
  with_elements(tensors.total, [&](auto* total) {
    with_elements(tensors.block, [&](auto* block) {
      with_elements(tensors.result, [&](auto* result) { kernel = dense_kernel<Sum>(total, block, result); });
    });
  });
  return kernel;
}

template <typename Args>
const char* sum_rows(const Args& args, int threads) {
  const AccumulateArgs& tensors = terms(args);
  const auto kernel = choose_kernel<decltype(start_row(args, {}, true))>(tensors);
  const int64_t grain = kGrainElements / std::max<int64_t>(tensors.dim, 1);
  parallel_for(row_count(tensors), grain, threads, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Row row = locate_row(tensors, index);
      kernel(tensors, row, start_row(args, row, true));
    }
  });
  return nullptr;
}

}  // namespace
}  // namespace cp

const char* cp_merge(const cp::MergeArgs* args, int threads, void*) { return cp::sum_rows(*args, threads); }

const char* cp_accumulate(const cp::AccumulateArgs* args, int threads, void*) { return cp::sum_rows(*args, threads); }
