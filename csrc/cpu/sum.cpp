// Merge and accumulate on the CPU. The loops are compiled for the dtypes of two terms and a result. More terms pass
// through them in turn, with a partial sum small enough to stay in the L1 cache.
#include "common/sum.h"

#include <type_traits>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/row.h"

namespace cp {
namespace {

constexpr int64_t kGrainElements = 32768;  // less than this is not worth waking a thread
constexpr int kGroupRows = 16;             // whose weights are worked out together, in vectors
constexpr int kPartialColumns = 256;
constexpr int kPrefetchElements = 1024;
constexpr int kPartial = kMaxTerms;  // the partial sum, as one more term

enum Step : uint8_t { kNextHead, kNextToken, kNextBatch };

// Consecutive rows.
struct Group {
  int size;
  Row first;
  Step steps[kGroupRows];                    // from each row to the next
  float weights[kMaxTerms + 1][kGroupRows];  // these two are only in a merge
  uint32_t kept[kMaxTerms + 1][kGroupRows];

  CP_INLINE Share share(int term, int i) const { return {weights[term][i], kept[term][i]}; }
};

CP_INLINE Step advance(const AccumulateArgs& tensors, Row& row) {
  if (++row.head < tensors.heads) return kNextHead;
  row.head = 0;
  if (++row.token < tensors.tokens) return kNextToken;
  row.token = 0;
  ++row.batch;
  return kNextBatch;
}

// The elements that each `Step` moves by in one tensor, so that finding a row takes one addition.
struct Distances {
  int64_t of[3];
};

CP_INLINE Distances distances(const AccumulateArgs& tensors, const int64_t* strides) {
  const int64_t last_head = (tensors.heads - 1) * strides[2], last_token = (tensors.tokens - 1) * strides[1];
  return {{strides[2], strides[1] - last_head, strides[0] - last_token - last_head}};
}

// Calls `function(i, lse)` for each of the group's rows.
template <typename Function>
CP_INLINE void for_each_lse(const AccumulateArgs& tensors, const Lse& lse, const Group& group, Function function) {
  const Distances distance = distances(tensors, lse.strides);
  int64_t offset = group.first.offset(lse.strides);
  for (int i = 0; i < group.size; offset += distance.of[group.steps[i++]]) function(i, lse.data[offset]);
}

CP_INLINE void set_weights(const MergeArgs& args, Group& group) {
  const int count = int(args.outs.count);
  float lses[kMaxTerms][kGroupRows], row_max[kGroupRows], row_sum[kGroupRows] = {}, new_lses[kGroupRows];
  for (int i = 0; i < kGroupRows; ++i) row_max[i] = -INFINITY;
  for (int term = 0; term < count; ++term) {
    for (int i = 0; i < kGroupRows; ++i) lses[term][i] = 0;
    for_each_lse(args.outs, args.lses[term], group, [&](int i, float lse) { lses[term][i] = lse; });
  }
  for (int term = 0; term < count; ++term)
    for (int i = 0; i < kGroupRows; ++i) row_max[i] = larger(row_max[i], lses[term][i]);
  for (int term = 0; term < count; ++term) {
    for (int i = 0; i < kGroupRows; ++i) {
      group.weights[term][i] = relative_weight(lses[term][i], row_max[i]);
      group.kept[term][i] = all_bits_if(!is_empty(lses[term][i]));
      row_sum[i] += group.weights[term][i];
    }
  }
  for (int term = 0; term < count; ++term)
    for (int i = 0; i < kGroupRows; ++i) group.weights[term][i] /= row_sum[i];
  for (int i = 0; i < kGroupRows; ++i) new_lses[i] = row_max[i] + log_of_sum(row_sum[i]);
  for_each_lse(args.outs, args.new_lse, group, [&](int i, float& lse) { lse = new_lses[i]; });
}

// What a pass reads or writes: a term, the result or the partial sum.
struct Operand {
  Tensor tensor;  // the partial sum's strides are 0, since each group uses it from its start
  Distances distance;
  int term;  // whose weights apply

  CP_INLINE int64_t start(const Group& group, int64_t column) const {
    return group.first.offset(tensor.strides) + column * tensor.strides[3];
  }
};

struct Pass {
  Operand total, block, result;
  void (*add)(const Pass&, const Group&, int64_t first_column, int64_t columns);
};

// The processor's own prefetching stops at the end of each page, and while the weights are being worked out.
template <typename Element>
CP_INLINE void prefetch_ahead(const Element* row, int64_t dim) {
  const uintptr_t start = uintptr_t(row) + kPrefetchElements * sizeof(Element);
  for (uintptr_t line = start; line < start + dim * sizeof(Element); line += 64) __builtin_prefetch((const void*)line);
}

template <typename DenseRow, bool kMerge, typename Total, typename Block, typename Result>
CP_INLINE void add_pair(const Pass& pass, const Group& group, int64_t first_column, int64_t columns) {
  const auto [total, block, result, _] = pass;  // a copy, which the compiler knows that no store changes
  int64_t total_at = total.start(group, first_column), block_at = block.start(group, first_column);
  int64_t result_at = result.start(group, first_column);
  for (int i = 0; i < group.size; ++i) {
    const auto* total_row = static_cast<Total*>(total.tensor.data) + total_at;
    const auto* block_row = static_cast<Block*>(block.tensor.data) + block_at;
    auto* result_row = static_cast<Result*>(result.tensor.data) + result_at;
    if (total.term != kPartial) prefetch_ahead(total_row, columns);
    prefetch_ahead(block_row, columns);
    if constexpr (kMerge) {
      const SoftmaxSum sum{group.share(total.term, i), group.share(block.term, i)};
      DenseRow::add(sum, total_row, block_row, result_row, columns);
    } else {
      DenseRow::add(PlainSum{}, total_row, block_row, result_row, columns);
    }
    total_at += total.distance.of[group.steps[i]];
    block_at += block.distance.of[group.steps[i]];
    result_at += result.distance.of[group.steps[i]];
  }
}

template <bool kMerge, typename... Elements>
auto fastest_add_pair(Elements*...) {
#ifdef CP_AVX2
  constexpr bool kHasHalf = (std::is_same_v<Elements, Float16> || ...);
  constexpr bool kHasBFloat = (std::is_same_v<Elements, BFloat16> || ...);
  using Avx2Row = std::conditional_t<kHasHalf && !kHasBFloat, F16cRow, PortableRow>;
  if (has_avx2()) return Builds<add_pair<Avx2Row, kMerge, Elements...>>::avx2;
#endif
  return Builds<add_pair<PortableRow, kMerge, Elements...>>::baseline;
}

template <bool kMerge>
Pass make_pass(const Operand& total, const Operand& block, const Operand& result) {
  Pass pass{total, block, result, nullptr};
  with_elements(total.tensor, [&](auto* totals) {
    with_elements(block.tensor, [&](auto* blocks) {
      with_elements(result.tensor, [&](auto* sums) { pass.add = fastest_add_pair<kMerge>(totals, blocks, sums); });
    });
  });
  return pass;
}

// One thread's sum of dense rows. Only the last pass writes the result, so that may be any of the terms.
template <bool kMerge>
class DenseSum {
 public:
  explicit DenseSum(const AccumulateArgs& tensors)
      : dim_(tensors.dim), width_(tensors.count == 2 ? dim_ : std::min<int64_t>(dim_, kPartialColumns)) {
    const auto operand = [&](const Tensor& tensor, int term) {
      return Operand{tensor, distances(tensors, tensor.strides), term};
    };
    const Operand partial{{partial_, Dtype::kFloat32, {}}, {{width_, width_, width_}}, kPartial};
    const int last = int(tensors.count) - 1;
    // A lone term is added to -0, the one value that leaves every addend as it is.
    if (last == 0) std::fill_n(partial_, kGroupRows * width_, -0.0f);
    for (int term = std::min(1, last); term <= last; ++term) {
      const Operand total = term == 1 ? operand(tensors.terms[0], 0) : partial;
      const Operand result = term == last ? operand(tensors.result, 0) : partial;
      passes_[pass_count_++] = make_pass<kMerge>(total, operand(tensors.terms[term], term), result);
    }
  }

  void add(const Group& group) {
    for (int64_t column = 0; column < dim_; column += width_)
      for (int i = 0; i < pass_count_; ++i) passes_[i].add(passes_[i], group, column, std::min(width_, dim_ - column));
  }

 private:
  const int64_t dim_, width_;
  int pass_count_ = 0;
  Pass passes_[kMaxTerms - 1];
  alignas(64) float partial_[kGroupRows * kPartialColumns];
};

template <bool kMerge>
void add_strided(const AccumulateArgs& tensors, const Group& group) {
  Row row = group.first;
  for (int i = 0; i < group.size; ++i, advance(tensors, row)) {
    for (int64_t column = 0; column < tensors.dim; ++column) {
      const auto at = [&](const Tensor& tensor) { return row.offset(tensor.strides) + column * tensor.strides[3]; };
      float acc = -0.0f;
      for (int term = 0; term < tensors.count; ++term) {
        with_elements(tensors.terms[term], [&](auto* data) {
          const float x = widen(data[at(tensors.terms[term])]);
          acc += kMerge ? group.share(term, i).of(x) : x;
        });
      }
      with_elements(tensors.result, [&](auto* data) { narrow(acc, data[at(tensors.result)]); });
    }
  }
}

template <bool kMerge, typename Prepare>
const char* sum_rows(const AccumulateArgs& tensors, int threads, Prepare prepare) {
  bool dense = tensors.result.strides[3] == 1;
  for (int term = 0; term < tensors.count; ++term) dense = dense && tensors.terms[term].strides[3] == 1;
  const int64_t grain = kGrainElements / std::max<int64_t>(tensors.dim, 1);
  parallel_for(row_count(tensors), grain, threads, [&](int64_t begin, int64_t end) {
    DenseSum<kMerge> dense_sum(tensors);
    Group group;
    std::fill_n(group.weights[kPartial], kGroupRows, 1.0f);
    std::fill_n(group.kept[kPartial], kGroupRows, all_bits_if(true));
    for (Row row = locate_row(tensors, begin); begin < end; begin += group.size) {
      group.size = int(std::min<int64_t>(kGroupRows, end - begin));
      group.first = row;
      for (int i = 0; i < group.size; ++i) group.steps[i] = advance(tensors, row);
      prepare(group);
      dense ? dense_sum.add(group) : add_strided<kMerge>(tensors, group);
    }
  });
  return nullptr;
}

}  // namespace
}  // namespace cp

const char* cp_merge(const cp::MergeArgs* args, int threads, void*) {
  const auto set_weights = cp::fastest<cp::set_weights>();
  return cp::sum_rows<true>(args->outs, threads, [&](auto& group) { set_weights(*args, group); });
}

const char* cp_accumulate(const cp::AccumulateArgs* args, int threads, void*) {
  return cp::sum_rows<false>(*args, threads, [](auto&) {});
}
