// The CPU behind the seam. Every call has finished its work when it returns.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "base/error.h"
#include "kernels/algebra.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/experts/experts.h"
#include "kernels/cpu/gemm_bf16.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/memory.h"
#include "kernels/decoding.h"
#include "kernels/devices.h"
#include "kernels/family_operations.h"
#include "kernels/objectives.h"
#include "kernels/stopwatch.h"

namespace trainer::cpu {
namespace {

std::string instruction_set() {
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  const int64_t best = usable != 0 ? usable & -usable : HWY_STATIC_TARGET;  // a lower bit is a better target
  return best == HWY_AVX3 ? "AVX-512" : hwy::TargetName(best);
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads)
      : info_{.kind = DeviceKind::kCpu,
              .name = processor_name(),
              .instruction_set = instruction_set(),
              .free_bytes = available_memory(),
              .bf16_instructions = std::string(bf16_instructions())},
        team_(threads) {}

  const DeviceInfo& info() const override { return info_; }

  Buffer allocate(DType dtype, int64_t rows, int64_t cols) override { return cpu::allocate(dtype, rows, cols); }
  Buffer allocate_host(DType dtype, int64_t rows, int64_t cols) override { return allocate(dtype, rows, cols); }
  int64_t scratch_bytes(const Workload& workload) const override {
    // The rounded factors are floats, or else bf16 with a second copy inside oneDNN.
    const int64_t for_rounding = workload.operands ? 2 * kRoundedElements * size_of(DType::kF32) : 0;
    return scratch_floats(workload) * size_of(DType::kF32) + team_.threads() * (gemm_bytes() + for_rounding);
  }
  void reserve(const Workload& workload) override {
    if (workload.dtype != DType::kF32) throw std::logic_error("the CPU keeps activations in fp32 only");
    operands_ = workload.operands.value_or(DType::kF32);
    team_.reserve(scratch_floats(workload));
  }

  void copy(const Tensor& to, const Tensor& from) override {
    if (to.bytes() != from.bytes()) throw std::logic_error("a copy's two sides differ in size");
    if (to.bytes() > 0) std::memmove(to.address, from.address, to.bytes());
  }
  void zero(const Tensor& tensor) override { std::fill_n(static_cast<char*>(tensor.address), tensor.bytes(), 0); }
  void synchronize() override {}
  void* stream() const override { return nullptr; }

  void embed(const Embed& op) override { cpu::embed(team_, op); }
  void embed_backward(const EmbedBackward& op) override { cpu::embed_backward(team_, op); }
  void linear(const Linear& op) override { cpu::linear(team_, op, operands_); }
  void linear_backward(const LinearBackward& op) override { cpu::linear_backward(team_, op, operands_); }
  void add_norm(const AddNorm& op) override { cpu::add_norm(team_, op); }
  void add_norm_backward(const AddNormBackward& op) override { cpu::add_norm_backward(team_, op); }
  void activate(const Activate& op) override { cpu::activate(team_, op); }
  void activate_backward(const ActivateBackward& op) override { cpu::activate_backward(team_, op); }
  void rope(const Rope& op) override { cpu::rope(team_, op); }
  void rope_backward(const RopeBackward& op) override { cpu::rope_backward(team_, op); }
  void attention(const Attention& op) override { cpu::attention(team_, op); }
  void attention_backward(const AttentionBackward& op) override {
    cpu::attention_backward(team_, op);
    if (op.angles) {
      const Rope rotation{
          .qkv = {}, .heads = op.forward.heads, .rows = op.forward.rows, .angles = op.angles, .k_weight = {}};
      rope_backward({.forward = rotation, .d_qkv = op.d_qkv, .d_q_weight = {}, .d_k_weight = {}});
    }
    if (op.d_bias)
      linear_backward({.d_out = op.d_qkv, .x = {}, .weight = {}, .d_bias = op.d_bias, .accumulate = op.accumulate});
  }
  void cross_entropy(const CrossEntropy& op) override { cpu::cross_entropy(team_, op); }
  void softmax_stats(const SplitCrossEntropy& op) override { cpu::softmax_stats(team_, op); }
  void split_cross_entropy(const SplitCrossEntropy& op) override { cpu::split_cross_entropy(team_, op); }
  void add_parts(const Tensor& total, const Tensor& parts) override { cpu::add_parts(team_, total, parts); }

  void add_squares(const Tensor& sum, const Tensor& x) override { cpu::add_squares(team_, {sum, x}); }
  void update(const Update& op) override { cpu::update(team_, op); }
  void add_fixed_point(const AddFixedPoint& op) override { cpu::add_fixed_point(team_, op); }
  void add_hash(const AddHash& op) override { cpu::add_hash(team_, op); }
  void convert(const Tensor& to, const Tensor& from) override { cpu::convert(team_, {to, from}); }

  Decoding& decoding() override { return *decoding_; }
  FamilyOperations& family_operations() override { return *family_operations_; }
  Experts& experts() override { return *experts_; }
  MatrixAlgebra& algebra() override { return *algebra_; }
  Objectives& objectives() override { return *objectives_; }
  std::unique_ptr<Stopwatch> stopwatch() override { return make_stopwatch(); }

 private:
  // Operations run one at a time, so they share their scratch.
  int64_t scratch_floats(const Workload& workload) const {
    return std::max({norm_scratch(workload), activation_scratch(workload), rotary_scratch(workload),
                     team_.threads() * attention_scratch_per_thread(workload.heads)});
  }

  DeviceInfo info_;
  Team team_;
  DType operands_ = DType::kF32;
  std::unique_ptr<Decoding> decoding_ = make_decoding(team_);
  std::unique_ptr<FamilyOperations> family_operations_ = make_family_operations(team_);
  std::unique_ptr<Experts> experts_ = make_experts(team_, operands_);
  std::unique_ptr<MatrixAlgebra> algebra_ = make_algebra(team_);
  std::unique_ptr<Objectives> objectives_ = make_objectives(team_);
};

}  // namespace
}  // namespace trainer::cpu

namespace trainer {

std::unique_ptr<Backend> open_cpu(int threads) {
  if (threads < 1) throw InputError("threads: must be at least 1, not {}", threads);
  const char* avx512 = std::getenv("TRAINER_AVX512");
  if (avx512 != nullptr && std::string_view(avx512) == "0") hwy::DisableTargets(HWY_AVX3);
  return std::make_unique<cpu::CpuBackend>(threads);
}

}  // namespace trainer
