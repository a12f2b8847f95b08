// Attention's two matrix products by `wgmma`. A warpgroup, four warps, multiplies 64 rows at once, of which each warp
// holds 16 as an Accumulator. The tensor cores read the right factor straight from shared memory, and work in the
// background.
#pragma once

#include "kernels/cuda/attention_products.cuh"

namespace trainer::cuda::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kWarpRows = 16;
inline constexpr int kDepthAtOnce = 16;
inline constexpr int kPanel = 64;  // the columns of one instruction, and of 128 bytes

// The layout that `wgmma` calls the 128-byte swizzle. Eight rows of a panel lie together as an atom, in which each row
// has its packs permuted so that a column of packs covers all banks. The atoms of the same eight rows are neighbours.
template <int kSize>
struct Swizzled {
  static constexpr int kStride = kSize;
  static constexpr int kAtom = 8 * kPanel;
  static constexpr int kAtomBytes = kAtom * sizeof(Bf16);

  static DEVICE int offset(unsigned row, unsigned column) {
    const unsigned line = row % 8;
    return row * kSize - line * (kSize - kPanel) + column / kPanel * kAtom + (column % kPanel ^ line * 8);
  }

  // The hardware takes the permutation from the address, so atoms must be aligned.
  static DEVICE Bf16* memory() {
    extern __shared__ __align__(1024) uint4 atoms[];
    return reinterpret_cast<Bf16*>(atoms);
  }
};

template <int kSize>
using SwizzledTile = Tile<Bf16, kSize, Swizzled<kSize>>;

// Tells `wgmma` of the part of a tile from (row, column) on. Addresses and distances count packs.
template <int kSize>
DEVICE uint64_t describe(SwizzledTile<kSize> tile, int row, int column) {
  constexpr uint64_t kToNextPanel = Swizzled<kSize>::kAtomBytes / kPackBytes;
  constexpr uint64_t kToNextRows = 8 * tile.kRowBytes / kPackBytes;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t start =
      shared_address(tile.first) / kPackBytes % (1 << 14) + Swizzled<kSize>::offset(row, column) / kPackSize<Bf16>;
  return (kToNextRows << 32 | kSwizzle128 << 62) | static_cast<uint32_t>(start + (kToNextPanel << 16));
}

// The compiler does not know that products work in the background. This stops it from moving any use of their
// registers across the instruction that begins or awaits them.
template <int kColumns>
DEVICE void pin(Accumulator<kWarpRows, kColumns>& accumulator) {
  accumulator.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)); });
}

DEVICE void pin(Fragment& fragment) {
  UNROLL for (uint32_t& square : fragment.squares) asm volatile("" : "+r"(square));
}

DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kLater, class... Accumulators>
DEVICE void await_products(Accumulators&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  (pin(results), ...);
}

// The tensor cores reach shared memory by a path of their own, which sees a thread's writes only after this.
DEVICE void show_writes_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define WGMMA                                                                         \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "                             \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define SQUARES(c) "+f"(top[c]), "+f"(top[c + 1]), "+f"(bottom[c]), "+f"(bottom[c + 1])
#define PANEL SQUARES(0), SQUARES(2), SQUARES(4), SQUARES(6), SQUARES(8), SQUARES(10), SQUARES(12), SQUARES(14)

// sum = a b^T, or with kAdds sum += a b^T.
template <bool kAdds>
DEVICE void multiply_tiles(Accumulator<kWarpRows, kPanel>& sum, uint64_t a, uint64_t b) {
  float* top = sum.values[0];
  float* bottom = sum.values[1];
  asm volatile(WGMMA "%32, %33, %34, 1, 1, 0, 0;" : PANEL : "l"(a), "l"(b), "n"(int{kAdds}));
}

// The panel of `sum` from `column` on += a b.
template <int kColumns>
DEVICE void multiply_fragment(Accumulator<kWarpRows, kColumns>& sum, int column, const Fragment& a, uint64_t b) {
  float* top = &sum.values[0][column / kQuad];
  float* bottom = &sum.values[1][column / kQuad];
  asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : PANEL
               : "r"(a.squares[0]), "r"(a.squares[1]), "r"(a.squares[2]), "r"(a.squares[3]), "l"(b));
}

#undef PANEL
#undef SQUARES
#undef WGMMA

// `left` is the whole warpgroup's tile. Do not keep it in registers instead: that is no faster, and ptxas 13.0 reuses
// a factor's registers within a loop although the next turn needs them.
template <int kRows, int kColumns, int kSize>
DEVICE Accumulator<kRows, kColumns> dot_products(SwizzledTile<kSize> left, SwizzledTile<kSize> right) {
  Accumulator<kRows, kColumns> result;
  begin_product();
  multiply_tiles<false>(result, describe(left, 0, 0), describe(right, 0, 0));
  UNROLL for (int k = kDepthAtOnce; k < kSize; k += kDepthAtOnce) {
    multiply_tiles<true>(result, describe(left, 0, k), describe(right, 0, k));
  }
  end_product();
  return result;
}

template <int kDepth, int kSize>
DEVICE void add_weighted(Accumulator<kWarpRows, kSize>& sum, const Accumulator<kWarpRows, kDepth>& weights,
                         SwizzledTile<kSize> tile) {
  Fragment left[kDepth / kDepthAtOnce];
  UNROLL for (int k = 0; k < kDepth; k += kDepthAtOnce) pin(left[k / kDepthAtOnce] = round_to_fragment(weights, 0, k));
  pin(sum);
  begin_product();
  UNROLL for (int k = 0; k < kDepth; k += kDepthAtOnce) {
    UNROLL for (int column = 0; column < kSize; column += kPanel) {
      multiply_fragment(sum, column, left[k / kDepthAtOnce], describe(tile, k, column));
    }
  }
  end_product();
}

}  // namespace trainer::cuda::hopper
