// `vectorised<f>()` is f, compiled for the widest vectors that this processor has.
#pragma once

namespace gpusim {

template <auto Function, class Signature = decltype(Function)>
struct Variants;

template <auto Function, class... Arguments>
struct Variants<Function, void (*)(Arguments...)> {
#ifdef __x86_64__
  [[gnu::target("avx2,fma,bmi,bmi2,popcnt"), gnu::flatten]] static void avx2(Arguments... arguments) {
    Function(arguments...);
  }
  [[gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma,bmi,bmi2,popcnt"), gnu::flatten]] static void avx512(
      Arguments... arguments) {
    Function(arguments...);
  }
#endif
};

template <auto Function>
decltype(Function) vectorised() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl")) return Variants<Function>::avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Variants<Function>::avx2;
#endif
  return Function;
}

}  // namespace gpusim
