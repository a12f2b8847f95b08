// Run-time choice of instruction set. A file of vector code names itself in HWY_TARGET_INCLUDE, and includes this
// header and then <hwy/foreach_target.h>, which compiles the file again for each target.
#pragma once

// AVX-512, AVX2, NEON, and whatever every processor of the architecture has. More targets would cost build time and
// gain little. SVE's vectors have no size at compile time, which the register tiles of attention need.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_BASELINE_TARGETS) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

#include <hwy/targets.h>

// Defines an operation of kernels.h as a call of the best target's function of the same name.
#define TRAINER_DISPATCH(name, Op) \
  HWY_EXPORT(name);                \
  void name(const Team& team, const Op& op) { HWY_DYNAMIC_DISPATCH(name)(team, op); }
