// cuBLAS. A handle owns its state from create to destroy, as the C interface demands.
#include <cublas_v2.h>

#include "api/gemm.h"
#include "api/runtime.h"
#include "core/memory.h"

using namespace gpusim;

struct cublasContext {  // NOLINT(readability-identifier-naming): the header names it
  int device;
  cudaStream_t stream = nullptr;
  bool allows_tf32 = false;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

namespace {

template <class Body>
cublasStatus_t with_handle(const char* function, cublasHandle_t handle, const Body& body) {
  return answer<cublasStatus_t>(function, [&] {
    require(handle != nullptr, CUBLAS_STATUS_NOT_INITIALIZED, "the handle is null");
    body();
  });
}

Matrix operand(const void* data, cudaDataType type, cublasOperation_t op, int rows, int columns, int ld,
               int64_t stride) {
  return {data, type, op == CUBLAS_OP_N ? rows : columns, op == CUBLAS_OP_N ? columns : rows, ld, stride};
}

}  // namespace

const char* cublasGetStatusName(cublasStatus_t status) {
  constexpr std::pair<cublasStatus_t, const char*> kNames[] = {
      {CUBLAS_STATUS_SUCCESS, "CUBLAS_STATUS_SUCCESS"},
      {CUBLAS_STATUS_NOT_INITIALIZED, "CUBLAS_STATUS_NOT_INITIALIZED"},
      {CUBLAS_STATUS_INVALID_VALUE, "CUBLAS_STATUS_INVALID_VALUE"},
      {CUBLAS_STATUS_NOT_SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"},
      {CUBLAS_STATUS_EXECUTION_FAILED, "CUBLAS_STATUS_EXECUTION_FAILED"}};
  for (const auto& [known, name] : kNames) {
    if (known == status) return name;
  }
  return "an unknown cuBLAS status";
}

const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return answer<cublasStatus_t>(__func__, [&] {
    start_runtime_or(CUBLAS_STATUS_NOT_INITIALIZED);
    *handle = new cublasContext{current_device()};
  });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return with_handle(__func__, handle, [&] { delete handle; });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return with_handle(__func__, handle, [&] { *handle = {handle->device, stream, handle->allows_tf32}; });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  return with_handle(__func__, handle, [&] {
    require(address_of(workspace) % 256 == 0, CUBLAS_STATUS_INVALID_VALUE,
            "the workspace must be aligned to 256 bytes");
    handle->workspace = workspace;
    handle->workspace_bytes = bytes;
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return with_handle(__func__, handle, [&] {
    handle->allows_tf32 = (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == CUBLAS_TF32_TENSOR_OP_MATH;
  });
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                                          long long a_stride, const void* b, cudaDataType b_type, int ldb,
                                          long long b_stride, const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long c_stride, int batches, cublasComputeType_t compute,
                                          cublasGemmAlgo_t) {
  return with_handle("cublasGemm", handle, [&] {
    const Matrix output{c, c_type, m, n, ldc, c_stride};
    if (handle->allows_tf32 && compute == CUBLAS_COMPUTE_32F && a_type == CUDA_R_32F)
      compute = CUBLAS_COMPUTE_32F_FAST_TF32;
    Gemm gemm{operand(a, a_type, op_a, m, k, lda, a_stride),
              operand(b, b_type, op_b, k, n, ldb, b_stride),
              output,
              output,
              op_a,
              op_b,
              batches,
              compute};
    gemm.alpha = *static_cast<const float*>(alpha);
    gemm.beta = *static_cast<const float*>(beta);
    gemm.workspace = handle->workspace;
    gemm.workspace_bytes = handle->workspace_bytes;
    enqueue_gemm("cublasGemm", gemm, handle->device, handle->stream);
  });
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c,
                                    c_type, ldc, 0, 1, compute, algorithm);
}
