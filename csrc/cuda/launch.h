// How a kernel's body gets its threads. kernels.cu defines `launch` for a GPU. Bodies use no shared memory and no
// barrier, so the tests can define it as a loop and run the same code on the host.
#pragma once

namespace cp {

constexpr int kThreads = 128;  // in a block

// Runs `body(block, thread)` for each thread of `body.blocks()` blocks. Returns null, or what went wrong.
// Registers are limited so that `Body::kMinBlocks` blocks fit on a multiprocessor; 0 leaves that to the compiler.
template <typename Body>
const char* launch(const Body& body, void* stream);

}  // namespace cp
