// What a window saves. These cases run only when asked for: tests/cli/test_gpu_work.py compares the simulator's counts
// of the two, and on the CPU each prints its time.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <string_view>

#include "kernels/devices.h"
#include "tests/kernels/rig.h"
#include "tests/support/catch.h"

namespace trainer::test {
namespace {

void attend_over_a_long_row(int64_t window) {
  constexpr int32_t kTokens = 4096;
  constexpr Heads kHeads{1, 1, 64};
  const char* device = std::getenv("TEST_DEVICE");
  const bool on_gpu = device != nullptr && std::string_view(device) == "cuda";
  Rig rig(on_gpu ? open_gpu(0) : open_cpu(1), on_gpu ? DType::kBf16 : DType::kF32, /*first_run=*/true);
  Workload workload = workload_of({kTokens});
  workload.heads = kHeads;
  rig.reserve(workload);
  const AttentionBackward op{.forward = {.out = rig.output(kTokens, kHeads.out_width()),
                                         .log_sum_exp = rig.output(kTokens, kHeads.query, DType::kF32),
                                         .qkv = rig.input(rig.random(kTokens, kHeads.qkv_width())),
                                         .heads = kHeads,
                                         .rows = rig.rows({kTokens}),
                                         .scale = 0.125F,
                                         .window = window},
                             .d_qkv = rig.output(kTokens, kHeads.qkv_width()),
                             .d_out = rig.input(rig.random(kTokens, kHeads.out_width()))};

  const auto least_milliseconds = [&](const auto& work) {
    double least = kInfinity;
    for (int turn = 0; turn < (on_gpu ? 1 : 20); ++turn) {
      const std::clock_t start = std::clock();
      work();
      least = std::min(least, 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    }
    return least;
  };
  const double forward = least_milliseconds([&] { rig->attention(op.forward); });
  const double backward = least_milliseconds([&] { rig->attention_backward(op); });
  if (!on_gpu)
    fmt::print("window {}: {:.2f} ms of processor time forward, {:.2f} backward\n", window, forward, backward);
  CHECK(std::ranges::all_of(rig.read(op.d_qkv).elements, [](Real x) { return std::isfinite(x.value); }));
}

TEST_CASE("4096 tokens without a window", "[.][window_work]") { attend_over_a_long_row(0); }
TEST_CASE("4096 tokens in windows of 512", "[.][window_work]") { attend_over_a_long_row(512); }

}  // namespace
}  // namespace trainer::test
