// The instruction set is chosen at run time, so that one build is safe and fast on every machine of a cluster.
#pragma once

namespace cp {

template <auto kFunction>
struct Builds;

template <typename... Arguments, void (*kFunction)(Arguments...)>
struct Builds<kFunction> {
  static void baseline(Arguments... arguments) { kFunction(arguments...); }
#ifdef __x86_64__
  __attribute__((target("avx2,fma"))) static void avx2(Arguments... arguments) { kFunction(arguments...); }
#endif
};

// The best build for this processor of a function that is always inlined.
template <auto kFunction>
auto fastest() {
#if defined(__x86_64__) && !defined(CP_BASELINE_ONLY)  // the tests define it, to run the other build too
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Builds<kFunction>::avx2;
#endif
  return Builds<kFunction>::baseline;
}

}  // namespace cp
