// The C interface of both libraries, which cp_kernels/ops/native_ops.py calls. It knows nothing of torch or Python.
#pragma once

#include <cstdint>

namespace cp {

constexpr int kInterfaceVersion = 3;  // raise it, here and in native_ops.py, with any change to this file

enum class Dtype : int64_t { kFloat32, kFloat16, kBFloat16 };

// A (batch, tokens, heads, dim) tensor. Strides count elements.
struct Tensor {
  void* data;
  Dtype dtype;
  int64_t strides[4];
};

// A (batch, tokens, heads) tensor.
struct Lse {
  float* data;
  int64_t strides[3];
};

constexpr int kMaxTerms = 8;

// result = the sum of the first `count` terms, at least one, in their order. The result may be any one of them.
struct AccumulateArgs {
  int64_t batch, tokens, heads, dim, count;
  Tensor result, terms[kMaxTerms];
};

// The same sum with each row's terms weighted by their share of the softmax. `new_lse` is never an input.
struct MergeArgs {
  AccumulateArgs outs;
  Lse new_lse, lses[kMaxTerms];
};

constexpr int kSlots = 10;
constexpr int kTileUnits = 512;

struct CopySide {
  int64_t slot, offset;  // the array starts at `addresses[slot] + offset` bytes
  int64_t strides[4];    // in units
};

// A copy of a 4-D array of fewer than 2^31 units. cp_kernels/ops/copy_jobs.py makes these.
struct CopyJob {
  int64_t first_tile;
  int64_t width;  // of a unit in bytes: 1, 2, 4, 8 or 16. Every unit is aligned to it.
  int64_t units;
  int64_t inner_sizes[3];
  CopySide source, target;
};

struct CopyArgs {
  const CopyJob* jobs;  // on the tensors' device
  int64_t job_count, tiles;
  char* addresses[kSlots];
};

}  // namespace cp

// The CPU library uses `threads`. The CUDA library uses `stream`, which belongs to the current device.
// Each function that returns a string returns null, or what went wrong.
#pragma GCC visibility push(default)
extern "C" {
int cp_interface_version();
const char* cp_why_not();
const char* cp_merge(const cp::MergeArgs* args, int threads, void* stream);
const char* cp_accumulate(const cp::AccumulateArgs* args, int threads, void* stream);
const char* cp_copy(const cp::CopyArgs* args, int threads, void* stream);
}
#pragma GCC visibility pop
