// A matrix product on the calling thread, by the library that the build chose.
#pragma once

#include <cstdint>

namespace trainer::cpu {

// A row-major matrix, or the transpose of one.
struct Factor {
  const float* data;
  int64_t stride;
  bool transposed = false;
};

// out (+)= left right
struct Gemm {
  float* out;
  int64_t out_stride;
  Factor left;   // [rows, depth]
  Factor right;  // [depth, columns]
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool accumulate = false;
};

// Call it from a task of a Team, which keeps the library from starting OpenMP threads.
void gemm(const Gemm& product);

}  // namespace trainer::cpu
