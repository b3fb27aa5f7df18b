// The CUDA library: the kernels' bodies, launched on a GPU.
#include <cuda_runtime.h>

#include <climits>

#include "cuda/entries.h"

namespace cp {

// Without __grid_constant__, indexing an array of the arguments would copy them all to each thread's stack.
template <typename Body>
__global__ void __launch_bounds__(kThreads, Body::kMinBlocks) kernel(const __grid_constant__ Body body) {
  body(blockIdx.x, threadIdx.x);
}

static const char* describe(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

template <typename Body>
const char* launch(const Body& body, void* stream) {
  const int64_t blocks = body.blocks();
  if (blocks == 0) return nullptr;
  if (blocks > INT_MAX) return "the tensors need more than 2^31 - 1 blocks";
  void* arguments[] = {const_cast<Body*>(&body)};
  return describe(cudaLaunchKernel(kernel<Body>, unsigned(blocks), kThreads, arguments, 0, cudaStream_t(stream)));
}

}  // namespace cp

// This fails as a launch would if the driver is too old, or if the library has no code for the current device.
const char* cp_why_not() {
  cudaFuncAttributes attributes;
  return cp::describe(cudaFuncGetAttributes(&attributes, cp::kernel<cp::CopyTiles>));
}
