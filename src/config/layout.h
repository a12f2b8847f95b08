#pragma once

#include <string>

#include "comm/mesh.h"

namespace trainer {

// How a recipe is run here. None of it changes what is computed, beyond rounding.
struct Layout {
  Mesh mesh;
  DType dtype = DType::kF32;
  int64_t micro = 0;

  std::string precision() const { return dtype == DType::kF32 ? "fp32" : "bf16"; }
};

}  // namespace trainer
