// Linear layers, through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>

#include "kernels/cuda/limits.h"
#include "kernels/cuda/stream.h"
#include "kernels/operations.h"

namespace trainer::cuda {

class Matmul {
 public:
  static constexpr ScratchSize kWorkspace = {.floats = kMatmulWorkspaceBytes / sizeof(float)};

  Matmul();

  void linear(Stream& stream, const Linear& op);
  void linear_backward(Stream& stream, const LinearBackward& op);

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

  // out (+)= left right + bias, in row-major terms.
  struct Product {
    Tensor out;
    Tensor left;
    bool transpose_left = false;
    Tensor right;
    bool transpose_right = false;
    Tensor bias;
    bool accumulate = false;

    int64_t depth() const { return transpose_left ? left.rows : left.cols; }
  };

  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> out;
    Owned<cublasLtMatrixLayout_t> left;
    Owned<cublasLtMatrixLayout_t> right;
    std::optional<cublasLtMatmulAlgo_t> algorithm;
  };

  // All that a plan depends on. Addresses are no part of it, so a product has the same bits wherever its tensors lie.
  using Shape = std::tuple<int64_t, int64_t, int64_t, DType, DType, bool, bool, bool>;

  static Owned<cublasLtMatrixLayout_t> layout_of(const Tensor& matrix);
  Plan make_plan(const Product& product, const Scratch& workspace) const;
  const Plan& plan_for(const Product& product, const Scratch& workspace);
  void multiply(Stream& stream, const Product& product);

  Owned<cublasLtHandle_t> library_;
  Owned<cublasLtMatmulPreference_t> preference_;
  std::map<Shape, Plan> plans_;
};

}  // namespace trainer::cuda
