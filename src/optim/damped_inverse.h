#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace trainer {

// Replaces the first `size` rows and columns of a positive semi-definite matrix on the host, M, by the inverse of
// M + damping I. It works in double precision on the calling thread.
void invert_damped(const Tensor& matrix, int64_t size, double damping);

}  // namespace trainer
