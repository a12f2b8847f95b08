// cuBLASLt is column-major, so it sees each of our matrices transposed. We therefore ask it for out^T = right^T left^T:
// `right` is its A and `left` its B.
#include "kernels/cuda/matmul.h"

#include "base/error.h"
#include "base/process/shared_library.h"
#include "kernels/cuda/launchers.h"

namespace trainer::cuda {
namespace {

// All that the seam promises of a tensor's address. Unless told, the heuristic assumes 256.
constexpr uint32_t kTensorAlignment = 16;

// Micro-batches of ragged rows keep bringing new token counts. Plans are cheap to make again, and come out the same.
constexpr size_t kMostPlans = 4096;

// Merely loading it takes 0.1 s and 200 MB, which a run on the CPU should not pay.
const SharedLibrary& library() {
  static const SharedLibrary cublas(fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR));
  return cublas;
}

#define CUBLAS(name) TRAINER_FUNCTION_OF(library(), name)

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error("{}: {}", call, CUBLAS(cublasLtGetStatusString)(status));
}

template <class Object, class... Parameters>
auto create(const char* call, cublasStatus_t (*make)(Object**, Parameters...), cublasStatus_t (*destroy)(Object*),
            std::type_identity_t<Parameters>... arguments) {
  Object* object = nullptr;
  check(make(&object, arguments...), call);
  return std::unique_ptr<Object, decltype(destroy)>(object, destroy);
}

// The library checks each value's size, so callers name its type.
template <class Value>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, std::type_identity_t<Value> value) {
  check(CUBLAS(cublasLtMatmulDescSetAttribute)(operation, attribute, &value, sizeof(Value)),
        "cublasLtMatmulDescSetAttribute");
}

template <class Value>
void prefer(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
            std::type_identity_t<Value> value) {
  check(CUBLAS(cublasLtMatmulPreferenceSetAttribute)(preference, attribute, &value, sizeof(Value)),
        "cublasLtMatmulPreferenceSetAttribute");
}

}  // namespace

Matmul::Matmul()
    : library_(create("cublasLtCreate", CUBLAS(cublasLtCreate), CUBLAS(cublasLtDestroy))),
      preference_(create("cublasLtMatmulPreferenceCreate", CUBLAS(cublasLtMatmulPreferenceCreate),
                         CUBLAS(cublasLtMatmulPreferenceDestroy))) {
  prefer<uint64_t>(preference_.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspace.bytes());
  // A product that is split along its depth must keep its partial sums in fp32.
  prefer<uint32_t>(preference_.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                   CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer<uint32_t>(preference_.get(), operand, kTensorAlignment);
  }
}

void Matmul::linear(Stream& stream, const Linear& op) {
  multiply(stream, {.out = op.out, .left = op.x, .right = op.weight, .transpose_right = true}, op.bias);
}

void Matmul::linear_backward(Stream& stream, const LinearBackward& op) {
  // The library's own bias gradient cannot accumulate.
  if (op.d_bias) bias_backward(stream, op);
  if (op.d_weight) {
    multiply(
        stream,
        {.out = op.d_weight, .left = op.d_out, .transpose_left = true, .right = op.x, .accumulate = op.accumulate});
  }
  // Last, so that the next operation finds it in the cache.
  if (op.d_x) multiply(stream, {.out = op.d_x, .left = op.d_out, .right = op.weight});
}

Matmul::Owned<cublasLtMatrixLayout_t> Matmul::layout_of(const Tensor& matrix) {
  return create("cublasLtMatrixLayoutCreate", CUBLAS(cublasLtMatrixLayoutCreate), CUBLAS(cublasLtMatrixLayoutDestroy),
                matrix.dtype == DType::kBf16 ? CUDA_R_16BF : CUDA_R_32F, matrix.cols, matrix.rows, matrix.cols);
}

Matmul::Plan Matmul::make_plan(const Product& product, bool with_bias, const Scratch& workspace) const {
  Plan plan{create("cublasLtMatmulDescCreate", CUBLAS(cublasLtMatmulDescCreate), CUBLAS(cublasLtMatmulDescDestroy),
                   CUBLAS_COMPUTE_32F, CUDA_R_32F),
            layout_of(product.out), layout_of(product.left), layout_of(product.right)};
  auto* operation = plan.operation.get();
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_right ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_left ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (with_bias) {
    set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // The heuristic takes the bias's alignment from this pointer, so show it the worst that the plan may meet.
    set<void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, workspace.floats + kTensorAlignment / sizeof(float));
  }

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      CUBLAS(cublasLtMatmulAlgoGetHeuristic)(library_.get(), operation, plan.right.get(), plan.left.get(),
                                             plan.out.get(), plan.out.get(), preference_.get(), 1, &best, &found);
  // Some versions call an epilogue on a single token invalid rather than unsupported.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_INVALID_VALUE && with_bias)) return plan;
  check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (found > 0) plan.algorithm = best.algo;
  return plan;
}

const Matmul::Plan& Matmul::plan_for(const Product& product, bool with_bias, const Scratch& workspace) {
  const Shape shape{product.out.rows,   product.out.cols,       product.depth(),         product.out.dtype,
                    product.left.dtype, product.transpose_left, product.transpose_right, with_bias};
  if (const auto known = plans_.find(shape); known != plans_.end()) return known->second;
  if (plans_.size() == kMostPlans) plans_.clear();
  return plans_.emplace(shape, make_plan(product, with_bias, workspace)).first->second;
}

void Matmul::multiply(Stream& stream, const Product& product, const Tensor& bias) {
  const Scratch workspace = stream.scratch(kWorkspace);
  const Plan& plan = plan_for(product, static_cast<bool>(bias), workspace);
  if (!plan.algorithm) {
    if (!bias) {
      throw Error("cublasLtMatmulAlgoGetHeuristic: no algorithm multiplies {} x {} by {} x {}", product.out.rows,
                  product.depth(), product.depth(), product.out.cols);
    }
    // In bf16 this may round twice, where the epilogue rounds once.
    spread_bias(stream, product.out, bias);
    Product unfused = product;
    unfused.accumulate = true;
    return multiply(stream, unfused);
  }

  if (bias) set<void*>(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.address);
  const float alpha = 1;
  const float beta = product.accumulate ? 1 : 0;
  check(CUBLAS(cublasLtMatmul)(library_.get(), plan.operation.get(), &alpha, product.right.address, plan.right.get(),
                               product.left.address, plan.left.get(), &beta, product.out.address, plan.out.get(),
                               product.out.address, plan.out.get(), &*plan.algorithm, workspace.floats,
                               kWorkspace.bytes(), stream.handle()),
        "cublasLtMatmul");
}

}  // namespace trainer::cuda
