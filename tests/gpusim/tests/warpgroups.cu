// Hopper's `wgmma`. The products here are exact, so a real GPU must give the same.
#include <cstdint>
#include <cstring>

#include "harness.h"

using gpusim::DeviceArray;

namespace {

constexpr int kSide = 64, kThreads = 128;

enum class Left { kShared, kRegisters };
enum class Bug {
  kNone,
  kNoProxyFence,
  kProxyFenceAfterBarrier,
  kNoBarrier,
  kNoProductFence,
  kNoCommit,
  kNoWait,
  kFactorOverwritten,
  kTileOverwrittenBeforeWait,
  kTileOverwrittenBeforeBarrier,
  kMisalignedAtoms,
  kWarpStaysOut
};

// Small whole numbers, so that every sum is exact.
__host__ __device__ int left_value(int row, int k) { return (row * 7 + k * k) % 13 - 6; }
__host__ __device__ int right_value(int k, int column) { return (k * 5 + column * column + column / 9) % 11 - 5; }

__device__ uint32_t to_bf16(int value) { return __float_as_uint(static_cast<float>(value)) >> 16; }

// The atoms of A and B alternate, so that the distance between them is not their size.
__device__ int swizzled(int line, int element) { return line / 8 * 1024 + line % 8 * 64 + (element ^ line % 8 * 8); }

__device__ uint64_t describe(const uint16_t* start) {
  return __cvta_generic_to_shared(start) / 16 % (1 << 14) | uint64_t{2048 / 16} << 32 | uint64_t{1} << 62;
}

#define WGMMA                                                                         \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "                             \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)

// out = 1 + A B, over the 16 values of k from kFirst on.
constexpr int kFirst = 16;

template <Left kLeft, int kTransposed, Bug kBug>
__global__ void multiply(float* out) {
  extern __shared__ __align__(1024) uint16_t tiles[];
  uint16_t *a = tiles, *b = tiles + 512;
  for (int i = threadIdx.x; i < kSide * kSide; i += kThreads) {
    const int line = i / kSide, element = i % kSide;
    a[swizzled(line, element)] = to_bf16(left_value(line, element));
    b[swizzled(line, element)] = to_bf16(kTransposed ? right_value(line, element) : right_value(element, line));
  }
  if (kBug != Bug::kNoProxyFence && kBug != Bug::kProxyFenceAfterBarrier) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if (kBug != Bug::kNoBarrier) __syncthreads();
  if (kBug == Bug::kProxyFenceAfterBarrier) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  if (kBug == Bug::kWarpStaysOut && threadIdx.x >= 96) return;

  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  uint32_t left[4];
  float sums[32];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int own_row = row + r % 2 * 8, k = kFirst + r / 2 * 8 + pair;
    left[r] = to_bf16(left_value(own_row, k)) | to_bf16(left_value(own_row, k + 1)) << 16;
    asm volatile("" : "+r"(left[r]));
  }
#pragma unroll
  for (float& sum : sums) asm volatile("mov.f32 %0, 0f3f800000;" : "=f"(sum));

  const uint64_t right =
      describe(b + (kTransposed ? swizzled(kFirst, 0) : kFirst) + (kBug == Bug::kMisalignedAtoms ? 64 : 0));
  if (kBug != Bug::kNoProductFence) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  if constexpr (kLeft == Left::kShared) {
    asm volatile(WGMMA "%32, %33, 1, 1, 1, 0, %34;" : SUMS : "l"(describe(a + kFirst)), "l"(right), "n"(kTransposed));
  } else {
    asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : SUMS
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(kTransposed));
  }
  // As an input, so that the compiler gives the new value no register of its own.
  if (kBug == Bug::kFactorOverwritten) asm volatile("mov.b32 %0, 0;" ::"r"(left[0]));
  if (kBug != Bug::kNoCommit) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (kBug == Bug::kTileOverwrittenBeforeWait) {
    __syncthreads();
    if (threadIdx.x == 0) b[kFirst] = 0;
  }
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(int{kBug == Bug::kNoWait}) : "memory");
  if (kBug != Bug::kTileOverwrittenBeforeBarrier) __syncthreads();
  if (threadIdx.x == kThreads - 1) b[kFirst] = 0;

#pragma unroll
  for (int i = 0; i < 32; ++i) {
    asm volatile("" : "+f"(sums[i]));
    out[(row + i / 2 % 2 * 8) * kSide + i / 4 * 8 + pair + i % 2] = sums[i];
  }
}

void expect_product(void (*kernel)(float*)) {
  std::vector<float> expected(kSide * kSide, 1);
  for (int i = 0; i < kSide * kSide; ++i) {
    for (int k = kFirst; k < kFirst + 16; ++k) expected[i] += left_value(i / kSide, k) * right_value(k, i % kSide);
  }
  const DeviceArray<float> out(expected.size());
  kernel<<<1, kThreads, 2 * kSide * kSide * sizeof(uint16_t)>>>(out.data());
  EXPECT(out.holds(expected));
}

}  // namespace

TEST(left_in_shared_memory) { expect_product(multiply<Left::kShared, 0, Bug::kNone>); }
TEST(left_in_registers) { expect_product(multiply<Left::kRegisters, 0, Bug::kNone>); }
TEST(left_in_shared_memory_and_right_transposed) { expect_product(multiply<Left::kShared, 1, Bug::kNone>); }
TEST(left_in_registers_and_right_transposed) { expect_product(multiply<Left::kRegisters, 1, Bug::kNone>); }

#define PRODUCT_FAULT(name, mistake, diagnosis)                                                                    \
  FAULT(name, diagnosis) {                                                                                         \
    expect_product(bug ? multiply<Left::kRegisters, 0, Bug::mistake> : multiply<Left::kRegisters, 0, Bug::kNone>); \
  }

PRODUCT_FAULT(no_proxy_fence, kNoProxyFence, "fence.proxy.async")
PRODUCT_FAULT(proxy_fence_after_the_barrier, kProxyFenceAfterBarrier, "fence.proxy.async")
PRODUCT_FAULT(no_barrier, kNoBarrier, "race in shared memory")
PRODUCT_FAULT(no_product_fence, kNoProductFence, "no wgmma.fence")
PRODUCT_FAULT(no_commit, kNoCommit, "wgmma has not been waited for")
PRODUCT_FAULT(no_wait, kNoWait, "wgmma has not been waited for")
PRODUCT_FAULT(factor_overwritten, kFactorOverwritten, "overwrites one of its registers")
PRODUCT_FAULT(tile_overwritten_before_the_wait, kTileOverwrittenBeforeWait, "wgmma has not been waited for: thread 0")
PRODUCT_FAULT(tile_overwritten_before_the_barrier, kTileOverwrittenBeforeBarrier, "race in shared memory")
PRODUCT_FAULT(misaligned_atoms, kMisalignedAtoms, "not aligned")
PRODUCT_FAULT(warp_stays_out, kWarpStaysOut, "have not all run the same")

FAULT(a_later_architecture, "cudaGetLastError") {
  if (bug) setenv("GPUSIM_COMPUTE_CAPABILITY", "10.0", 1);
  expect_product(multiply<Left::kShared, 0, Bug::kNone>);
}
