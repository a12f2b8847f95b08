// The seam between the model, which is written once, and the hardware.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/operations.h"
#include "kernels/tensor.h"

namespace trainer {

class Decoding;
class Experts;
class FamilyOperations;
class Fp8;
class MatrixAlgebra;
class Objectives;
class Stopwatch;

enum class DeviceKind : uint8_t { kCpu, kCuda };

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  std::string name;                            // the hardware, for people
  std::string instruction_set = {};            // what decides the bits: "AVX2", or the GPU's model
  int64_t free_bytes = 0;                      // when it was opened; for a CPU, of the machine or its control group
  std::optional<double> peak_bf16_flops = {};  // dense, where it is known
  std::optional<double> peak_fp32_flops = {};
  int64_t width_multiple = 1;            // the model's widths must be multiples of this
  std::vector<int64_t> head_sizes = {};  // that attention supports; empty: any
  std::string bf16_instructions = {};    // with which a CPU multiplies bf16; empty if it has none
  bool multiplies_fp8 = false;

  // All that decides the bits of a run whose linear layers round their operands to that type.
  std::string arithmetic(std::optional<DType> operands) const {
    const bool is_used = operands == DType::kBf16 && !bf16_instructions.empty();
    return is_used ? instruction_set + " and " + bf16_instructions : instruction_set;
  }
};

// The largest shapes that operations will be given, from which a back end sizes its scratch memory.
struct Workload {
  DType dtype = DType::kF32;
  int64_t tokens = 0;
  int64_t width = 0;
  int64_t ffn_width = 0;  // F; a gated layer's first matrix has 2 F outputs
  int64_t vocab = 0;      // padded
  Heads heads;
  // The type that linear layers round their operands to, where that is narrower than `dtype`.
  std::optional<DType> operands = {};
};

// All that a memory plan needs to know.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual int64_t scratch_bytes(const Workload& workload) const = 0;
};

// Work is queued in order and may still be running when a call returns: only `synchronize` waits for it.
// Tensors start at a multiple of 16 bytes, int32 ones and exact sums at a multiple of their element's size.
// One thread at a time may use a back end.
class Backend : public Device {
 public:
  // Memory comes uninitialised. Host memory from `allocate_host` is what copies need in order not to block.
  virtual Buffer allocate(DType dtype, int64_t rows, int64_t cols) = 0;
  virtual Buffer allocate_host(DType dtype, int64_t rows, int64_t cols) = 0;
  // After `reserve`, which takes `scratch_bytes` in place of any it took before, no operation within the workload
  // allocates.
  virtual void reserve(const Workload& workload) = 0;

  // Either side may be host memory, which must then be left alone until the next `synchronize`.
  virtual void copy(const Tensor& to, const Tensor& from) = 0;
  virtual void zero(const Tensor& tensor) = 0;
  virtual void synchronize() = 0;
  // The cudaStream_t that work is queued on, for collectives to order themselves against; null on the CPU.
  virtual void* stream() const = 0;

  virtual void embed(const Embed& op) = 0;
  virtual void embed_backward(const EmbedBackward& op) = 0;
  virtual void linear(const Linear& op) = 0;
  virtual void linear_backward(const LinearBackward& op) = 0;
  virtual void add_norm(const AddNorm& op) = 0;
  virtual void add_norm_backward(const AddNormBackward& op) = 0;
  virtual void activate(const Activate& op) = 0;
  virtual void activate_backward(const ActivateBackward& op) = 0;
  // A linear layer and the activation of its result, and the reverse. A back end may make each pair one kernel, and
  // then need not write `of_linear.d_x`.
  virtual void linear_activate(const Linear& of_linear, const Activate& of_activation) {
    linear(of_linear);
    activate(of_activation);
  }
  virtual void linear_activate_backward(const LinearBackward& of_linear, const ActivateBackward& of_activation) {
    linear_backward(of_linear);
    activate_backward(of_activation);
  }
  virtual void rope(const Rope& op) = 0;
  virtual void rope_backward(const RopeBackward& op) = 0;
  virtual void attention(const Attention& op) = 0;
  virtual void attention_backward(const AttentionBackward& op) = 0;
  virtual void cross_entropy(const CrossEntropy& op) = 0;
  virtual void softmax_stats(const SplitCrossEntropy& op) = 0;
  virtual void split_cross_entropy(const SplitCrossEntropy& op) = 0;
  // Gradients of norms and biases are sums over all tokens. A back end may put off the last stage of such a sum, to do
  // it along with other work. They are complete only after this call.
  virtual void finish_vector_gradients() {}
  // `total` becomes the sum of the rows of `parts`, added from first to last in fp32.
  virtual void add_parts(const Tensor& total, const Tensor& parts) = 0;

  // Adds the squares of an fp32 vector, a multiple of 8 long, to an exact sum. See kNormBlock.
  virtual void add_squares(const Tensor& sum, const Tensor& x) = 0;
  virtual void update(const Update& op) = 0;
  virtual void add_fixed_point(const AddFixedPoint& op) = 0;
  virtual void add_hash(const AddHash& op) = 0;
  // fp32 to bf16, or fixed point (int64) to fp32, to the nearest even; a multiple of 8 long.
  virtual void convert(const Tensor& to, const Tensor& from) = 0;

  // What only some runs need. Their work goes in the same queue.
  virtual Decoding& decoding() = 0;
  virtual MatrixAlgebra& algebra() = 0;
  virtual Objectives& objectives() = 0;
  virtual Experts& experts() { throw std::logic_error("this device has no experts"); }
  virtual FamilyOperations& family_operations() { throw std::logic_error("this device lacks those operations"); }
  // Only where DeviceInfo::multiplies_fp8.
  virtual Fp8& fp8() { throw std::logic_error("this device has no fp8"); }
  virtual std::unique_ptr<Stopwatch> stopwatch() = 0;
};

}  // namespace trainer
