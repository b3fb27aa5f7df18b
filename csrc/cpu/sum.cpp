// Merge and accumulate on the CPU.
#include "common/sum.h"

#include <type_traits>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/row.h"

namespace cp {
namespace {

constexpr int64_t kGrainElements = 32768;  // less than this is not worth waking a thread
constexpr int kGroupRows = 16;             // whose weights are worked out together, in vectors
constexpr int kPrefetchElements = 1024;

template <typename Sum>
struct Group {
  int size;
  Row rows[kGroupRows];
  Sum sums[kGroupRows];
};

Row next_row(const AccumulateArgs& tensors, Row row) {
  if (row.head + 1 < tensors.heads) return {row.batch, row.token, row.head + 1};
  return row.token + 1 < tensors.tokens ? Row{row.batch, row.token + 1, 0} : Row{row.batch + 1, 0, 0};
}

CP_INLINE void weigh(const MergeArgs& args, Group<SoftmaxSum>& group) {
  float lses[kGroupRows] = {}, block_lses[kGroupRows] = {}, new_lses[kGroupRows];
  for (int i = 0; i < group.size; ++i) {
    lses[i] = lse_at(args.lse, group.rows[i]);
    block_lses[i] = lse_at(args.block_lse, group.rows[i]);
  }
  for (int i = 0; i < kGroupRows; ++i) group.sums[i] = softmax_sum(lses[i], block_lses[i], new_lses[i]);
  for (int i = 0; i < group.size; ++i) lse_at(args.new_lse, group.rows[i]) = new_lses[i];
}

// The processor's own prefetching stops at the end of each page, and while the weights are being worked out.
template <typename Element>
CP_INLINE void prefetch_ahead(const Element* row, int64_t dim) {
  const uintptr_t start = uintptr_t(row) + kPrefetchElements * sizeof(Element);
  for (uintptr_t line = start; line < start + dim * sizeof(Element); line += 64) __builtin_prefetch((const void*)line);
}

template <typename DenseRow, typename Sum, typename Total, typename Block, typename Result>
CP_INLINE void add_dense(const AccumulateArgs& args, const Group<Sum>& group) {
  const AccumulateArgs tensors = args;  // a copy, which the compiler knows that no store changes
  for (int index = 0; index < group.size; ++index) {
    const Row row = group.rows[index];
    const auto* total = static_cast<Total*>(tensors.total.data) + row.offset(tensors.total.strides);
    const auto* block = static_cast<Block*>(tensors.block.data) + row.offset(tensors.block.strides);
    auto* result = static_cast<Result*>(tensors.result.data) + row.offset(tensors.result.strides);
    prefetch_ahead(total, tensors.dim);
    prefetch_ahead(block, tensors.dim);
    DenseRow::add(group.sums[index], total, block, result, tensors.dim);
  }
}

template <typename Sum>
void add_strided(const AccumulateArgs& tensors, const Group<Sum>& group) {
  for (int i = 0; i < group.size; ++i)
    for (int64_t column = 0; column < tensors.dim; ++column) sum_element(tensors, group.rows[i], column, group.sums[i]);
}

template <typename Sum, typename... Elements>
auto fastest_add_dense(Elements*...) {
#ifdef CP_AVX2
  constexpr bool kHasHalf = (std::is_same_v<Elements, Float16> || ...);
  constexpr bool kHasBFloat = (std::is_same_v<Elements, BFloat16> || ...);
  using Avx2Row = std::conditional_t<kHasHalf && !kHasBFloat, F16cRow, PortableRow>;
  if (has_avx2()) return Builds<add_dense<Avx2Row, Sum, Elements...>>::avx2;
#endif
  return Builds<add_dense<PortableRow, Sum, Elements...>>::baseline;
}

template <typename Sum>
auto choose_add(const AccumulateArgs& tensors) {
  auto add = add_strided<Sum>;
  if (tensors.total.strides[3] != 1 || tensors.block.strides[3] != 1 || tensors.result.strides[3] != 1) return add;
  with_elements(tensors.total, [&](auto* total) {
    with_elements(tensors.block, [&](auto* block) {
      with_elements(tensors.result, [&](auto* result) { add = fastest_add_dense<Sum>(total, block, result); });
    });
  });
  return add;
}

template <typename Sum, typename Weigh>
const char* sum_rows(const AccumulateArgs& tensors, int threads, Weigh weigh_group) {
  const auto add = choose_add<Sum>(tensors);
  const int64_t grain = kGrainElements / std::max<int64_t>(tensors.dim, 1);
  parallel_for(row_count(tensors), grain, threads, [&](int64_t begin, int64_t end) {
    Group<Sum> group;
    for (Row row = locate_row(tensors, begin); begin < end; begin += group.size) {
      group.size = int(std::min<int64_t>(kGroupRows, end - begin));
      for (int i = 0; i < group.size; ++i, row = next_row(tensors, row)) group.rows[i] = row;
      weigh_group(group);
      add(tensors, group);
    }
  });
  return nullptr;
}

}  // namespace
}  // namespace cp

const char* cp_merge(const cp::MergeArgs* args, int threads, void*) {
  const auto weigh = cp::fastest<cp::weigh>();
  return cp::sum_rows<cp::SoftmaxSum>(args->outs, threads, [&](auto& group) { weigh(*args, group); });
}

const char* cp_accumulate(const cp::AccumulateArgs* args, int threads, void*) {
  return cp::sum_rows<cp::PlainSum>(*args, threads, [](auto&) {});
}
