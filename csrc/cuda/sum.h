// Merge and accumulate on a GPU: what one thread does. Dtypes are run-time values, and all threads branch alike.
#pragma once

#include <initializer_list>
#include <type_traits>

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
  const int64_t vectors = (row.offset(tensor.strides) + column) / kVector;
  return static_cast<Bytes16*>(tensor.data) + (tensor.dtype == Dtype::kFloat32 ? 2 * vectors : vectors);
}

CP_INLINE Vector load_vector(const Tensor& tensor, Row row, int64_t column) {
  const Bytes16* address = vector_at(tensor, row, column);
  Vector vector{address[0], {}};
  if (tensor.dtype == Dtype::kFloat32) vector.high = address[1];
  return vector;
}

CP_INLINE Elements<float, kVector> widen_vector(const Tensor& tensor, const Vector& vector) {
  Elements<float, kVector> result;
  with_elements(tensor, [&](auto* data) {
    using Element = std::remove_pointer_t<decltype(data)>;
    const auto elements = bit_cast<Elements<Element, sizeof(Vector) / sizeof(Element)>>(vector);
    for (int i = 0; i < kVector; ++i) result.values[i] = widen(elements.values[i]);
  });
  return result;
}

CP_INLINE void store_vector(const Tensor& tensor, Row row, int64_t column, const Elements<float, kVector>& floats) {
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

CP_INLINE const AccumulateArgs& terms(const AccumulateArgs& args) { return args; }
CP_INLINE const AccumulateArgs& terms(const MergeArgs& args) { return args.outs; }

// How to add the elements of a row. Of the threads that share the row, only its `owner` writes the new lse.
CP_INLINE PlainSum start_row(const AccumulateArgs&, Row, bool /*owner*/) { return {}; }

CP_INLINE SoftmaxSum start_row(const MergeArgs& args, Row row, bool owner) {
  float new_lse;
  const SoftmaxSum sum = softmax_sum(lse_at(args.lse, row), lse_at(args.block_lse, row), new_lse);
  if (owner) lse_at(args.new_lse, row) = new_lse;
  return sum;
}

// Each thread takes `kColumns` elements of a row: a vector, or one element at any strides.
template <typename Args, int kColumns>
struct SumRows {
  Args args;

  // A row of no elements still has an lse to merge.
  CP_INLINE uint64_t row_threads() const { return terms(args).dim ? terms(args).dim / kColumns : 1; }

  int64_t blocks() const { return (row_count(terms(args)) * row_threads() + kThreads - 1) / kThreads; }

  CP_INLINE void operator()(int64_t block_index, int thread) const {
    const AccumulateArgs& tensors = terms(args);
    const uint64_t index = block_index * kThreads + thread, row_index = index / row_threads();
    if (row_index >= uint64_t(row_count(tensors))) return;
    const Row row = locate_row(tensors, row_index);
    const int64_t column = (index - row_index * row_threads()) * kColumns;
    if constexpr (kColumns == kVector) {
      const Vector total = load_vector(tensors.total, row, column), block = load_vector(tensors.block, row, column);
      const auto sum = start_row(args, row, column == 0);
      auto result = widen_vector(tensors.total, total);
      const auto addend = widen_vector(tensors.block, block);
      for (int i = 0; i < kVector; ++i) result.values[i] = sum(result.values[i], addend.values[i]);
      store_vector(tensors.result, row, column, result);
    } else {
      const auto sum = start_row(args, row, column == 0);
      if (tensors.dim) sum_element(tensors, row, column, sum);
    }
  }
};

inline bool in_vectors(const AccumulateArgs& tensors) {
  for (const Tensor& tensor : {tensors.total, tensors.block, tensors.result}) {
    const int64_t* strides = tensor.strides;
    if (uintptr_t(tensor.data) % sizeof(Bytes16) || strides[3] != 1 || (strides[0] | strides[1] | strides[2]) % kVector)
      return false;
  }
  return tensors.dim > 0 && tensors.dim % kVector == 0;
}

template <typename Args>
const char* launch_sum(const Args& args, void* stream) {
  if (in_vectors(terms(args))) return launch(SumRows<Args, kVector>{args}, stream);
  return launch(SumRows<Args, 1>{args}, stream);
}

}  // namespace cp
