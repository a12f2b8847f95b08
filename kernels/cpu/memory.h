#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace trainer::cpu {

// Uninitialised memory, on huge pages if it is large. Throws Error if there is not that much.
Buffer allocate(DType dtype, int64_t rows, int64_t cols);

}  // namespace trainer::cpu
