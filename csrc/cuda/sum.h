// Merge and accumulate on a GPU: what one thread does. Dtypes are run-time values, and all threads branch alike.
#pragma once

#include <type_traits>

#include "common/softmax.h"
#include "common/sum.h"
#include "cuda/launch.h"

namespace cp {

constexpr int kVector = 8;  // elements in 16 bytes of the narrowest dtype

// Eight elements as they lie in memory. Loading is apart from converting, so that all loads are in flight together.
struct Vector {
  Bytes16 low, high;  // only fp32 needs both
};

template <typename Element, int kCount>
struct Elements {
  Element values[kCount];
};

CP_INLINE Bytes16* vector_at(const Tensor& tensor, Row row, int64_t column) {
  const int64_t bytes = (row.offset(tensor.strides) + column) * (tensor.dtype == Dtype::kFloat32 ? 4 : 2);
  return reinterpret_cast<Bytes16*>(static_cast<char*>(tensor.data) + bytes);
}

CP_INLINE void load(const Tensor& tensor, Row row, int64_t column, Vector& vector) {
  const Bytes16* address = vector_at(tensor, row, column);
  vector.low = address[0];
  if (tensor.dtype == Dtype::kFloat32) vector.high = address[1];
}

CP_INLINE Elements<float, kVector> as_floats(const Tensor& tensor, const Vector& vector) {
  Elements<float, kVector> result;
  with_elements(tensor, [&](auto* data) {
    using Element = std::remove_pointer_t<decltype(data)>;
    const auto elements = bit_cast<Elements<Element, sizeof(Vector) / sizeof(Element)>>(vector);
    for (int i = 0; i < kVector; ++i) result.values[i] = widen(elements.values[i]);
  });
  return result;
}

CP_INLINE void store(const Tensor& tensor, Row row, int64_t column, const Elements<float, kVector>& floats) {
  Bytes16* address = vector_at(tensor, row, column);
  with_elements(tensor, [&](auto* data) {
    using Element = std::remove_pointer_t<decltype(data)>;
    Elements<Element, kVector> elements;
    for (int i = 0; i < kVector; ++i) narrow(floats.values[i], elements.values[i]);
    constexpr int kParts = sizeof elements / sizeof(Bytes16);
    const auto parts = bit_cast<Elements<Bytes16, kParts>>(elements);
    for (int i = 0; i < kParts; ++i) address[i] = parts.values[i];
  });
}

// The same three for one element, at any strides.
CP_INLINE void load(const Tensor& tensor, Row row, int64_t column, uint32_t& bits) {
  const int64_t offset = row.offset(tensor.strides) + column * tensor.strides[3];
  if (tensor.dtype == Dtype::kFloat32) {
    bits = static_cast<uint32_t*>(tensor.data)[offset];
  } else {
    bits = static_cast<uint16_t*>(tensor.data)[offset];
  }
}

CP_INLINE Elements<float, 1> as_floats(const Tensor& tensor, uint32_t bits) {
  if (tensor.dtype == Dtype::kFloat32) return {{bit_cast<float>(bits)}};
  return {{tensor.dtype == Dtype::kFloat16 ? widen(Float16(uint16_t(bits))) : widen(BFloat16(uint16_t(bits)))}};
}

CP_INLINE void store(const Tensor& tensor, Row row, int64_t column, const Elements<float, 1>& floats) {
  const int64_t offset = row.offset(tensor.strides) + column * tensor.strides[3];
  with_elements(tensor, [&](auto* data) { narrow(floats.values[0], data[offset]); });
}

CP_INLINE const AccumulateArgs& tensors_of(const AccumulateArgs& args) { return args; }
CP_INLINE const AccumulateArgs& tensors_of(const MergeArgs& args) { return args.outs; }

// Calls `function(term)` for each of up to `kCapacity` terms. Unrolled, so that arrays stay in registers.
template <int kCapacity, int kTerm = 0, typename Function>
CP_INLINE void for_each_term(int count, Function function) {
  function(kTerm);
  if constexpr (kTerm + 1 < kCapacity) {
    if (kTerm + 1 < count) for_each_term<kCapacity, kTerm + 1>(count, function);
  }
}

// Sets each term's share of the row's softmax, and returns the new lse. The lses beyond `count` are -inf.
template <int kCapacity>
CP_INLINE float softmax(int count, const float (&lses)[kCapacity], float (&weights)[kCapacity]) {
  float row_max = -INFINITY, row_sum = 0;
  // Over the whole capacity: a branch here is joined with those of the loads, which then wait for each other.
  for (const float lse : lses) row_max = larger(row_max, lse);
  for_each_term<kCapacity>(count, [&](int term) {
    weights[term] = relative_weight(lses[term], row_max);
    row_sum += weights[term];
  });
  const float scale = 1 / row_sum;
  for (float& weight : weights) weight *= scale;
  return row_max + log_of_sum(row_sum);
}

// Each thread takes `kColumns` elements of a row in every term: a vector, or one element at any strides.
template <typename Args, int kColumns, int kCapacity>
struct SumRows {
  static constexpr bool kMerge = std::is_same_v<Args, MergeArgs>;
  // Left to itself, ptxas spills from the largest kernels to fit one more block on a multiprocessor.
  static constexpr int kMinBlocks = kColumns == kVector && kCapacity == kMaxTerms ? 4 : 0;
  Args args;

  // A row of no elements still has an lse to merge.
  CP_INLINE uint64_t row_threads() const { return tensors_of(args).dim ? tensors_of(args).dim / kColumns : 1; }

  int64_t blocks() const { return (row_count(tensors_of(args)) * row_threads() + kThreads - 1) / kThreads; }

  CP_INLINE void operator()(int64_t block_index, int thread) const {
    const AccumulateArgs& tensors = tensors_of(args);
    const uint64_t index = block_index * kThreads + thread, row_index = index / row_threads();
    if (row_index >= uint64_t(row_count(tensors))) return;
    const Row row = locate_row(tensors, row_index);
    const int64_t column = (index - row_index * row_threads()) * kColumns;
    const int count = int(tensors.count);
    const bool has_elements = kColumns == kVector || tensors.dim > 0;

    std::conditional_t<kColumns == kVector, Vector, uint32_t> loaded[kCapacity] = {};
    float lses[kCapacity], weights[kCapacity] = {};
    for (float& lse : lses) lse = -INFINITY;
    for_each_term<kCapacity>(count, [&](int term) {
      if (has_elements) load(tensors.terms[term], row, column, loaded[term]);
      if constexpr (kMerge) lses[term] = lse_at(args.lses[term], row);
    });

    if constexpr (kMerge) {
      const float new_lse = softmax(count, lses, weights);
      if (column == 0) lse_at(args.new_lse, row) = new_lse;  // one of the threads that share the row
    }
    Elements<float, kColumns> acc;
    for_each_term<kCapacity>(count, [&](int term) {
      const auto floats = as_floats(tensors.terms[term], loaded[term]);
      for (int i = 0; i < kColumns; ++i) {
        const float addend = kMerge ? (is_empty(lses[term]) ? 0 : floats.values[i]) * weights[term] : floats.values[i];
        acc.values[i] = term == 0 ? addend : acc.values[i] + addend;
      }
    });
    if (has_elements) store(tensors.result, row, column, acc);
  }
};

inline bool in_vectors(const Tensor& tensor) {
  const int64_t* strides = tensor.strides;
  return uintptr_t(tensor.data) % sizeof(Bytes16) == 0 && strides[3] == 1 &&
         (strides[0] | strides[1] | strides[2]) % kVector == 0;
}

template <typename Args>
const char* launch_sum(const Args& args, void* stream) {
  const AccumulateArgs& tensors = tensors_of(args);
  bool vectors = tensors.dim > 0 && tensors.dim % kVector == 0 && in_vectors(tensors.result);
  for (int term = 0; term < tensors.count; ++term) vectors = vectors && in_vectors(tensors.terms[term]);
  if (!vectors) return launch(SumRows<Args, 1, kMaxTerms>{args}, stream);
  // Registers grow with the capacity, and few terms need many threads to keep enough loads in flight.
  if (tensors.count <= 2) return launch(SumRows<Args, kVector, 2>{args}, stream);
  if (tensors.count <= 4) return launch(SumRows<Args, kVector, 4>{args}, stream);
  return launch(SumRows<Args, kVector, kMaxTerms>{args}, stream);
}

}  // namespace cp
