// The CUDA library with its threads run in turn on the host. A race shows as a result that depends on their order.
#include "cuda/entries.h"

template <typename Body>
const char* cp::launch(const Body& body, void* backwards) {
  const int64_t threads = body.blocks() * kThreads;
  for (int64_t i = 0; i < threads; ++i) {
    const int64_t thread = backwards ? threads - 1 - i : i;
    body(thread / kThreads, thread % kThreads);
  }
  return nullptr;
}

const char* cp_why_not() { return nullptr; }
