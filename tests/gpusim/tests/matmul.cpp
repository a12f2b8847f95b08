// cuBLASLt: an answer, and the rules that hardware enforces only sometimes.
#include <cublasLt.h>

#include "harness.h"

using gpusim::DeviceArray;

namespace {

constexpr size_t kWorkspaceBytes = 1 << 16;

// D = A B + beta D for 2 x 2 matrices. Its descriptors last until the test's process ends.
struct Matmul {
  DeviceArray<float> a{std::vector<float>{1, 2, 3, 4, 0}}, b{std::vector<float>{5, 6, 7, 8}};
  DeviceArray<char> workspace{kWorkspaceBytes};
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  cublasOperation_t op_b = CUBLAS_OP_N;
  float* bias = nullptr;
  float beta = 0;
  int a_offset = 0;
  uint32_t a_alignment = 256;

  void run(float* d, cudaStream_t stream = nullptr) const {
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatrixLayout_t layout = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    OK(cublasLtCreate(&handle));
    OK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, &op_b, sizeof op_b));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias));
    OK(cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 2, 2, 2));
    OK(cublasLtMatmulPreferenceCreate(&preference));
    OK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &a_alignment, 4));
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    OK(cublasLtMatmulAlgoGetHeuristic(handle, operation, layout, layout, layout, layout, preference, 1, &choice,
                                      &found));
    const float alpha = 1;
    OK(cublasLtMatmul(handle, operation, &alpha, a.data() + a_offset, layout, b.data(), layout, &beta, d, layout, d,
                      layout, &choice.algo, workspace.data(), kWorkspaceBytes, stream));
  }
};

}  // namespace

FAULT(bias_pointer_left_set, "the bias pointer must be set if") {
  const DeviceArray<float> bias(std::vector<float>{100, 200}), d(4);
  const Matmul matmul{.epilogue = bug ? CUBLASLT_EPILOGUE_DEFAULT : CUBLASLT_EPILOGUE_BIAS, .bias = bias.data()};
  matmul.run(d.data());
  EXPECT(d.holds({123, 234, 131, 246}));
}

FAULT(bias_gradient_of_untransposed_b, "BGRADB needs B transposed") {
  const DeviceArray<float> gradient(2), d(4, 1);
  const Matmul matmul{.epilogue = CUBLASLT_EPILOGUE_BGRADB,
                      .op_b = bug ? CUBLAS_OP_N : CUBLAS_OP_T,
                      .bias = gradient.data(),
                      .beta = 1};
  matmul.run(d.data());
  EXPECT(d.holds({27, 39, 31, 45}) && gradient.holds({12, 14}));
}

FAULT(alignment_below_what_the_heuristic_assumed, "matrix A lacks the alignment of 256") {
  const DeviceArray<float> d(4);
  const Matmul matmul{.a_offset = 1, .a_alignment = bug ? 256U : 4U};
  matmul.run(d.data());
  EXPECT(d.holds({34, 15, 46, 21}));
}

FAULT(accumulation_into_fresh_memory, "of C is uninitialised") {
  const DeviceArray<float> d(4);
  const Matmul matmul{.beta = bug ? 1.0F : 0.0F};
  matmul.run(d.data());
  EXPECT(d.holds({23, 34, 31, 46}));
}

FAULT(output_overwrites_input, "the output overlaps an input") {
  const DeviceArray<float> d(4);
  const Matmul matmul;
  matmul.run(bug ? matmul.b.data() : d.data());
}

FAULT(workspace_shared_by_two_streams, "race between streams") {
  const DeviceArray<float> first(4), second(4);
  const Matmul matmul;
  matmul.run(first.data());
  matmul.run(second.data(), bug ? gpusim::new_stream() : nullptr);
  EXPECT(first.read() == second.read());
}

FAULT(data_kept_in_the_workspace, "of the source is uninitialised") {
  const DeviceArray<float> d(4);
  const Matmul matmul;
  char* kept = matmul.workspace.data() + kWorkspaceBytes / 2;
  OK(cudaMemset(kept, 7, 1));
  if (bug) matmul.run(d.data());
  char value = 0;
  OK(cudaMemcpy(&value, kept, 1, cudaMemcpyDeviceToHost));
  EXPECT(value == 7);
}
