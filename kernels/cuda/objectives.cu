#include "kernels/cuda/objectives/distillation.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/objective_rows.h"
#include "kernels/preference_rows.h"

namespace trainer::cuda {
namespace {

constexpr int kThreads = 128;

template <int kCount>
struct Lanes {
  static DEVICE int first() { return threadIdx.x % kCount; }
  static DEVICE int count() { return kCount; }
  static DEVICE float sum(float value) { return across_lanes(value, Sum{}, kCount); }
  static DEVICE float max(float value) { return across_lanes(value, Max{}, kCount); }
  static DEVICE void add(const Tensor& sum, float value) {
    if (first() == 0) add_exactly(element<int64_t>(sum, 0), value);
  }
};

template <class Op, int kLanes>
__global__ void __launch_bounds__(kThreads) objective_kernel(const Op op, int64_t rows) {
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  if (row < rows) objective_rows::apply(op, row, Lanes<kLanes>{});
}

class CudaObjectives final : public Objectives {
 public:
  explicit CudaObjectives(Stream& stream) : stream_(stream) {}

  void example_loss(const ExampleLoss& op) override { launch<kWarp>("example_loss", op, op.outputs.rows); }
  void hessian_product(const HessianProduct& op) override { launch<kWarp>("hessian_product", op, op.out.rows); }
  void mask_targets(const MaskTargets& op) override { launch<1>("mask_targets", op, op.drawn.rows); }
  void log_probabilities(const LogProbabilities& op) override { launch<1>("log_probabilities", op, op.out.rows); }
  void token_accuracy(const TokenAccuracy& op) override {
    launch<kWarp>("token_accuracy", op, op.split.part.logits.rows);
  }
  void policy_loss(const PolicyLoss& op) override { launch<1>("policy_loss", op, op.token_weights.rows); }
  void answer_sums(const AnswerSums& op) override { launch<kWarp>("answer_sums", op, op.out.rows); }
  void preference_loss(const PreferenceLoss& op) override { launch<kWarp>("preference_loss", op, op.sums.rows); }
  void distillation_loss(const DistillationLoss& op) override { cuda::distillation_loss(stream_, op); }

 private:
  template <int kLanes, class Op>
  void launch(const char* name, const Op& op, int64_t rows) {
    stream_.launch(name, objective_kernel<Op, kLanes>, {dim3(ceil_div(rows * kLanes, kThreads)), kThreads}, op, rows);
  }

  Stream& stream_;
};

}  // namespace

std::unique_ptr<Objectives> make_objectives(Stream& stream) { return std::make_unique<CudaObjectives>(stream); }

}  // namespace trainer::cuda
