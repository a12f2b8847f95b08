#include "optim/damped_inverse.h"

#define EIGEN_DONT_PARALLELIZE
#define EIGEN_NO_CPUID  // block sizes, and with them the last bits, would otherwise follow the machine's caches
#define EIGEN_DEFAULT_L1_CACHE_SIZE 32768
#define EIGEN_DEFAULT_L2_CACHE_SIZE 524288
#define EIGEN_DEFAULT_L3_CACHE_SIZE 4194304
#include <Eigen/Cholesky>

namespace trainer {

void invert_damped(const Tensor& matrix, int64_t size, double damping) {
  Eigen::Map<Eigen::MatrixXf, 0, Eigen::OuterStride<>> values(matrix.data<float>(), size, size,
                                                              Eigen::OuterStride<>(matrix.cols));
  // Summed in fp32, the matrix may be indefinite by more than a very small damping makes up for.
  Eigen::LLT<Eigen::MatrixXd> cholesky;
  do {
    cholesky.compute(values.cast<double>() + damping * Eigen::MatrixXd::Identity(size, size));
    damping *= 10;
  } while (cholesky.info() != Eigen::Success);

  // From the diagonal down, columns of the inverse need only the factor's corner below them: a third of the work.
  constexpr int64_t kColumns = 96;
  for (int64_t first = 0; first < size; first += kColumns) {
    const int64_t height = size - first;
    const int64_t width = std::min(kColumns, height);
    const auto corner = cholesky.matrixLLT().bottomRightCorner(height, height);
    Eigen::MatrixXd columns = Eigen::MatrixXd::Identity(height, width);
    corner.triangularView<Eigen::Lower>().solveInPlace(columns);
    corner.transpose().triangularView<Eigen::Upper>().solveInPlace(columns);
    // Adding zero turns -0 into 0, as a sum over replicas would.
    values.block(first, first, height, width) = columns.cast<float>().array() + 0.0F;
    values.block(first, first + width, width, height - width) =
        values.block(first + width, first, height - width, width).transpose();
  }
}

}  // namespace trainer
