// Linear layers, through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>

#include "kernels/algebra.h"
#include "kernels/cuda/limits.h"
#include "kernels/cuda/stream.h"
#include "kernels/operations.h"

namespace trainer::cuda {

class Matmul {
 public:
  static constexpr ScratchSize kWorkspace = {.floats = kMatmulWorkspaceBytes / sizeof(float)};

  Matmul();

  // `bias`, if there is one, is added to each row.
  void multiply(Stream& stream, const Product& product, const Tensor& bias = {});
  void linear(Stream& stream, const Linear& op);
  void linear_backward(Stream& stream, const LinearBackward& op);

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> out;
    Owned<cublasLtMatrixLayout_t> left;
    Owned<cublasLtMatrixLayout_t> right;
    std::optional<cublasLtMatmulAlgo_t> algorithm = {};
  };

  // All that a plan depends on. Addresses are no part of it, so a product has the same bits wherever its tensors lie.
  using Shape = std::tuple<int64_t, int64_t, int64_t, DType, DType, bool, bool, bool>;

  static Owned<cublasLtMatrixLayout_t> layout_of(const Tensor& matrix);
  Plan make_plan(const Product& product, bool with_bias, const Scratch& workspace) const;
  const Plan& plan_for(const Product& product, bool with_bias, const Scratch& workspace);

  Owned<cublasLtHandle_t> library_;
  Owned<cublasLtMatmulPreference_t> preference_;
  std::map<Shape, Plan> plans_;
};

}  // namespace trainer::cuda
