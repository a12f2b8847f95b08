#include <cblas.h>

#include "kernels/cpu/gemm.h"

// Null with any other library.
extern "C" [[gnu::weak]] void openblas_set_num_threads(int threads);

namespace trainer::cpu {

void gemm(const Gemm& product) {
  // OpenBLAS may have a pool of threads that knows nothing of OpenMP, and its sums follow the size of that pool.
  [[maybe_unused]] static const bool single_threaded = [] {
    if (openblas_set_num_threads != nullptr) openblas_set_num_threads(1);
    return true;
  }();
  const auto& [out, out_stride, left, right, rows, columns, depth, accumulate] = product;
  cblas_sgemm(CblasRowMajor, left.transposed ? CblasTrans : CblasNoTrans, right.transposed ? CblasTrans : CblasNoTrans,
              rows, columns, depth, 1, left.data, left.stride, right.data, right.stride, accumulate ? 1 : 0, out,
              out_stride);
}

}  // namespace trainer::cpu
