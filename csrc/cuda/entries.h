// The entry points of the CUDA library, for the one file that also defines `launch`.
#pragma once

#include "cuda/copy.h"
#include "cuda/sum.h"

int cp_interface_version() { return cp::kInterfaceVersion; }

const char* cp_merge(const cp::MergeArgs* args, int, void* stream) { return cp::launch_sum(*args, stream); }

const char* cp_accumulate(const cp::AccumulateArgs* args, int, void* stream) { return cp::launch_sum(*args, stream); }

const char* cp_copy(const cp::CopyArgs* args, int, void* stream) { return cp::launch(cp::CopyTiles{*args}, stream); }
