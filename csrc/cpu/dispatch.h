// The instruction set is chosen at run time, so that one build is safe and fast on every machine of a cluster.
#pragma once

#if defined(__x86_64__) && !defined(CP_BASELINE_ONLY)  // the tests define it, to run the other build too
#include <cpuid.h>
#define CP_AVX2 __attribute__((target("avx2,fma,f16c")))
#endif

namespace cp {

#ifdef CP_AVX2
inline bool has_avx2() {
  static const bool found = [] {
    unsigned a, b, c, d;  // not every compiler's __builtin_cpu_supports knows F16C
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_FMA) && (c & bit_F16C);
  }();
  return found;
}
#endif

template <auto kFunction>
struct Builds;

template <typename... Arguments, void (*kFunction)(Arguments...)>
struct Builds<kFunction> {
  static void baseline(Arguments... arguments) { kFunction(arguments...); }
#ifdef CP_AVX2
  CP_AVX2 static void avx2(Arguments... arguments) { kFunction(arguments...); }
#endif
};

// The best build for this processor of a function that is always inlined.
template <auto kFunction>
auto fastest() {
#ifdef CP_AVX2
  if (has_avx2()) return Builds<kFunction>::avx2;
#endif
  return Builds<kFunction>::baseline;
}

}  // namespace cp
