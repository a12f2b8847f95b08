// The memory plan is the allocation itself: every part takes its tensors from a Memory, and one that only counts
// tells what a run would need.
#pragma once

#include <array>
#include <numeric>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "kernels/backend.h"

namespace trainer {

enum class Use : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kAverage,
  kActivations,
  kLogits,
  kInput,
  kScratch,
  kCheckpoint,
  kProcess
};
inline constexpr std::array<std::string_view, 10> kUseNames = {"weights",     "gradients", "optimizer", "polyak",
                                                               "activations", "logits",    "input",     "scratch",
                                                               "checkpoint",  "process"};

struct MemoryPlan {
  std::array<int64_t, kUseNames.size()> bytes{};  // by Use

  int64_t total() const { return std::accumulate(bytes.begin(), bytes.end(), int64_t{0}); }
};

class Memory {
 public:
  static Memory on(Backend& backend) { return {backend, &backend}; }
  // Every tensor that this one hands out is absent.
  static Memory counting(const Device& device) { return {device, nullptr}; }

  bool is_host() const { return device_.info().kind == DeviceKind::kCpu; }

  Tensor take(Use use, DType dtype, int64_t rows, int64_t cols = 1) {
    count(use, rows * cols * size_of(dtype));
    if (backend_ == nullptr || rows * cols == 0) return {};
    return buffers_.emplace_back(backend_->allocate(dtype, rows, cols)).tensor();
  }

  // Staging memory for copies. It counts only where the host is the device.
  Tensor take_host(Use use, DType dtype, int64_t size) {
    if (is_host()) count(use, size * size_of(dtype));
    if (backend_ == nullptr || size == 0) return {};
    return buffers_.emplace_back(backend_->allocate_host(dtype, size, 1)).tensor();
  }

  void reserve_scratch(const Workload& workload) {
    count(Use::kScratch, device_.scratch_bytes(workload));
    if (backend_ != nullptr) backend_->reserve(workload);
  }

  // For host memory that others take. It too counts only where the host is the device.
  void expect_on_host(int64_t bytes) { count(Use::kProcess, is_host() ? bytes : 0); }

  const MemoryPlan& plan() const { return plan_; }

 private:
  Memory(const Device& device, Backend* backend) : device_(device), backend_(backend) {}

  void count(Use use, int64_t bytes) { plan_.bytes[static_cast<size_t>(use)] += round_up(bytes, kAlignment); }

  const Device& device_;
  Backend* backend_;
  MemoryPlan plan_;
  std::vector<Buffer> buffers_;
};

}  // namespace trainer
