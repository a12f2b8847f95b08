#include "kernels/cuda/backend.h"

#include <stdexcept>
#include <utility>

#include "kernels/algebra.h"
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/families/family_operations.h"
#include "kernels/cuda/fp8/fp8.h"
#include "kernels/cuda/gemm/second_stream.h"
#include "kernels/cuda/hopper/linear_activate.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/stream.h"
#include "kernels/decoding.h"
#include "kernels/experiments.h"
#include "kernels/objectives.h"
#include "kernels/stopwatch.h"

namespace trainer::cuda {
namespace {

ScratchSize scratch_for(const Workload& workload) {
  ScratchSize size = either(kMatmulWorkspace, {.parts = kPendingSumBytes / size_of(DType::kF32)});
  for (const auto need : {embedding_scratch, bias_scratch, norm_scratch, activation_scratch, rotary_scratch,
                          attention_scratch, hopper::linear_activate_scratch}) {
    size = either(size, need(workload));
  }
  return size;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, DeviceInfo info) : info_(std::move(info)), stream_(device) {
    if (is_on(Experiment::kSecondStream)) second_stream_.emplace(device);
    // Only now, when the context and cuBLASLt have taken their share.
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    info_.free_bytes = static_cast<int64_t>(free);
  }

  const DeviceInfo& info() const override { return info_; }

  Buffer allocate(DType dtype, int64_t rows, int64_t cols) override {
    stream_.select_device();
    return allocate_on_device(dtype, rows, cols);
  }

  Buffer allocate_host(DType dtype, int64_t rows, int64_t cols) override {
    stream_.select_device();
    return allocate_pinned(dtype, rows, cols);
  }

  int64_t scratch_bytes(const Workload& workload) const override {
    return scratch_for(workload).bytes() + (second_stream_ ? kMatmulWorkspace.bytes() : 0);
  }

  void reserve(const Workload& workload) override {
    queue().scratch(scratch_for(workload));
    if (second_stream_) second_stream_->reserve();
  }

  void copy(const Tensor& to, const Tensor& from) override {
    if (to.bytes() != from.bytes()) throw std::logic_error("a copy between tensors of different sizes");
    if (to.size() == 0) return;
    check(cudaMemcpyAsync(to.address, from.address, to.bytes(), cudaMemcpyDefault, queue().handle()),
          "cudaMemcpyAsync");
  }

  void zero(const Tensor& tensor) override { queue().zero(tensor); }
  void synchronize() override { queue().synchronize(); }
  void* stream() const override { return stream_.handle(); }

  void embed(const Embed& op) override { cuda::embed(queue(), op); }
  void embed_backward(const EmbedBackward& op) override { cuda::embed_backward(queue(), op); }
  void linear(const Linear& op) override { matmul_.linear(queue(), op); }
  void linear_backward(const LinearBackward& op) override {
    second_stream_ ? second_stream_->linear_backward(queue(), matmul_, op) : matmul_.linear_backward(queue(), op);
  }
  void add_norm(const AddNorm& op) override { cuda::add_norm(queue(), op); }
  void add_norm_backward(const AddNormBackward& op) override { cuda::add_norm_backward(queue(), op); }
  void activate(const Activate& op) override { cuda::activate(queue(), op); }
  void activate_backward(const ActivateBackward& op) override { cuda::activate_backward(queue(), op); }

  void linear_activate(const Linear& of_linear, const Activate& of_activation) override {
    if (!hopper::has_linear_activate(stream_, of_linear, of_activation)) {
      return Backend::linear_activate(of_linear, of_activation);
    }
    hopper::linear_activate(queue(), of_linear, of_activation);
  }

  void linear_activate_backward(const LinearBackward& of_linear, const ActivateBackward& of_activation) override {
    if (!hopper::has_linear_activate_backward(stream_, of_linear, of_activation)) {
      return Backend::linear_activate_backward(of_linear, of_activation);
    }
    LinearBackward of_parameters = of_linear;
    of_parameters.d_x = {};
    linear_backward(of_parameters);
    hopper::linear_activate_backward(queue(), of_linear, of_activation);
  }

  void rope(const Rope& op) override { cuda::rope(queue(), op); }
  void rope_backward(const RopeBackward& op) override { cuda::rope_backward(queue(), op); }
  void attention(const Attention& op) override { cuda::attention(queue(), op); }
  void attention_backward(const AttentionBackward& op) override { cuda::attention_backward(queue(), op); }
  void cross_entropy(const CrossEntropy& op) override { cuda::cross_entropy(queue(), op); }
  void softmax_stats(const SplitCrossEntropy& op) override { cuda::softmax_stats(queue(), op); }
  void split_cross_entropy(const SplitCrossEntropy& op) override { cuda::split_cross_entropy(queue(), op); }
  void finish_vector_gradients() override { queue().pending_sums().finish(); }
  void add_parts(const Tensor& total, const Tensor& parts) override { cuda::add_parts(queue(), total, parts); }
  void add_squares(const Tensor& sum, const Tensor& x) override { cuda::add_squares(queue(), sum, x); }
  void update(const Update& op) override { cuda::update(queue(), op); }
  void add_fixed_point(const AddFixedPoint& op) override { cuda::add_fixed_point(queue(), op); }
  void add_hash(const AddHash& op) override { cuda::add_hash(queue(), op); }
  void convert(const Tensor& to, const Tensor& from) override { cuda::convert(queue(), to, from); }

  Decoding& decoding() override { return on_device(*decoding_); }
  FamilyOperations& family_operations() override { return on_device(*family_operations_); }
  Experts& experts() override { return on_device(*experts_); }
  MatrixAlgebra& algebra() override { return on_device(*algebra_); }
  Objectives& objectives() override { return on_device(*objectives_); }
  Fp8& fp8() override { return on_device(*fp8_); }
  std::unique_ptr<Stopwatch> stopwatch() override { return make_stopwatch(stream_); }

 private:
  // CUDA's current device belongs to the thread, and this may not be the thread that opened the back end.
  template <class Part>
  Part& on_device(Part& part) {
    stream_.select_device();
    return part;
  }
  Stream& queue() { return on_device(stream_); }

  DeviceInfo info_;
  Stream stream_;
  Matmul matmul_;
  std::optional<SecondStream> second_stream_;
  std::unique_ptr<Decoding> decoding_ = make_decoding(stream_);
  std::unique_ptr<FamilyOperations> family_operations_ = make_family_operations(stream_);
  std::unique_ptr<Experts> experts_ = make_experts(stream_);
  std::unique_ptr<MatrixAlgebra> algebra_ = make_algebra(stream_, matmul_);
  std::unique_ptr<Objectives> objectives_ = make_objectives(stream_);
  std::unique_ptr<Fp8> fp8_ = make_fp8(stream_, matmul_);
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, DeviceInfo info) {
  return std::make_unique<CudaBackend>(device, std::move(info));
}

}  // namespace trainer::cuda
