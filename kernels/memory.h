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
  kCheckpoint
};
inline constexpr std::array<std::string_view, 9> kUseNames = {
    "weights", "gradients", "optimizer", "polyak", "activations", "logits", "input", "scratch", "checkpoint"};

struct MemoryPlan {
  std::array<int64_t, kUseNames.size()> bytes{};  // by Use

  int64_t total() const { return std::accumulate(bytes.begin(), bytes.end(), int64_t{0}); }
};

class Memory {
 public:
  // When it only counts, every tensor that it hands out is absent.
  enum class Mode : uint8_t { kAllocate, kCountOnly };

  Memory(Backend& backend, Mode mode) : backend_(backend), mode_(mode) {}

  Tensor take(Use use, DType dtype, int64_t rows, int64_t cols = 1) {
    count(use, rows * cols * size_of(dtype));
    if (mode_ == Mode::kCountOnly || rows * cols == 0) return {};
    return buffers_.emplace_back(backend_.allocate(dtype, rows, cols)).tensor();
  }

  // Staging memory for copies. It counts only where the host is the device.
  Tensor take_host(Use use, DType dtype, int64_t size) {
    if (backend_.info().kind == DeviceKind::kCpu) count(use, size * size_of(dtype));
    if (mode_ == Mode::kCountOnly || size == 0) return {};
    return buffers_.emplace_back(backend_.allocate_host(dtype, size, 1)).tensor();
  }

  void reserve_scratch(const Workload& workload) {
    count(Use::kScratch, backend_.scratch_bytes(workload));
    if (mode_ == Mode::kAllocate) backend_.reserve(workload);
  }

  const MemoryPlan& plan() const { return plan_; }

 private:
  void count(Use use, int64_t bytes) { plan_.bytes[static_cast<size_t>(use)] += round_up(bytes, kAlignment); }

  Backend& backend_;
  Mode mode_;
  MemoryPlan plan_;
  std::vector<Buffer> buffers_;
};

}  // namespace trainer
