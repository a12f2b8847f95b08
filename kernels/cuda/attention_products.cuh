// The two matrix products that attention is made of, each by one warp: on tensor cores for bf16, and by plain
// multiply-adds for fp32. Both keep their results in the tensor cores' layout, so the kernels need not know which.
#pragma once

#include "kernels/cuda/amax.cuh"
#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/reduce.cuh"

namespace trainer::cuda {

// A quad is four neighbouring lanes.
inline constexpr int kQuad = 4;

DEVICE int lane() { return threadIdx.x % kWarp; }

// A matrix in a warp's registers. Of each 8 x 8 square, a quad holds one row and each of its lanes two columns.
template <int kRows, int kColumns>
struct Accumulator {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / kQuad;
  float values[kOwnRows][kOwnColumns];

  // Where this lane's values[r][c] lies.
  static DEVICE int row(int r) { return 8 * r + lane() / kQuad; }
  static DEVICE int column(int c) { return c / 2 * 8 + lane() % kQuad * 2 + c % 2; }

  // Calls `visit(values[r][c], r, c)`.
  template <class Visit>
  DEVICE void for_each(Visit visit) {
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      UNROLL for (int c = 0; c < kOwnColumns; ++c) visit(values[r][c], r, c);
    }
  }

  // Stores the sum of each column in `sums`. The whole warp must call.
  DEVICE void sum_columns(float* sums) const {
    const auto own = [&](int c) {
      float sum = values[0][c];
      UNROLL for (int r = 1; r < kOwnRows; ++r) sum += values[r][c];
      return sum;
    };
    // Of two lanes that both have terms of two sums, each takes over one. That needs one shuffle, not two.
    const auto share_out = [](float first, float second, int distance) {
      const bool is_upper = (lane() & distance) != 0;
      return (is_upper ? second : first) + __shfl_xor_sync(kAllLanes, is_upper ? first : second, distance);
    };
    UNROLL for (int c = 0; c < kOwnColumns; c += 4) {
      float sum = share_out(share_out(own(c), own(c + 1), kQuad), share_out(own(c + 2), own(c + 3), kQuad), 2 * kQuad);
      sum += __shfl_xor_sync(kAllLanes, sum, 4 * kQuad);
      if (lane() < 4 * kQuad) sums[c * kQuad + column(lane() / kQuad)] = sum;
    }
  }

  // Of the first `rows` rows, as stored in T. The whole warp must call.
  template <class T>
  DEVICE void raise_amax(const Tensor& total, int rows) const {
    if (!present(total)) return;
    Amax<T> amax(total);
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      if (row(r) >= rows) continue;
      UNROLL for (int c = 0; c < kOwnColumns; c += 2) amax.see(Floats<2>{values[r][c], values[r][c + 1]});
    }
    amax.raise_by_warp();
  }

  // Goes by way of a tile that no other warp uses, so as to write whole packs.
  template <class T, class Layout>
  DEVICE void write_to(const Vectors<T>& vectors, int position, Tile<T, kColumns, Layout> staging) const {
    __syncwarp();
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      UNROLL for (int c = 0; c < kOwnColumns; c += 2) {
        store(staging.at(row(r), column(c)), Floats<2>{values[r][c], values[r][c + 1]});
      }
    }
    __syncwarp();
    staging.template write_to<kRows>(vectors, position);
  }

  // A quad's floats fill a sector as they are.
  DEVICE void write_to(const Vectors<float>& vectors, int position) const {
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      if (position + row(r) >= vectors.length) continue;
      UNROLL for (int c = 0; c < kOwnColumns; c += 2) {
        store(vectors.at(position + row(r)) + column(c), Floats<2>{values[r][c], values[r][c + 1]});
      }
    }
  }
};

// A 16 x 16 square of bf16, as four of 8 x 8 in the order in which `mma` takes them.
struct Fragment {
  uint32_t squares[4];
};

// What a fragment is in a product. The tile's vectors are the rows of the left factor, or the columns or the rows of
// the right one. A right factor serves two products, and each needs its two squares in neighbouring registers.
enum class Role { kLeftRows, kRightColumns, kRightRows };

template <Role kRole, int kSize, class Layout>
DEVICE Fragment load_fragment(Tile<Bf16, kSize, Layout> tile, int row, int column) {
  // Each eight lanes point at the rows of one square.
  const int square = lane() / 8;
  const int down = kRole == Role::kRightColumns ? square / 2 : square % 2;
  const int across = kRole == Role::kRightColumns ? square % 2 : square / 2;
  const uint32_t address = shared_address(tile.from(row).at(8 * down + lane() % 8, column + 8 * across));
  Fragment f;
  if constexpr (kRole == Role::kRightRows) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.squares[0]), "=r"(f.squares[1]), "=r"(f.squares[2]), "=r"(f.squares[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.squares[0]), "=r"(f.squares[1]), "=r"(f.squares[2]), "=r"(f.squares[3])
                 : "r"(address)
                 : "memory");
  }
  return f;
}

// The 16 x 16 part of `accumulator` at (row, column), as a left factor.
template <int kRows, int kColumns>
DEVICE Fragment round_to_fragment(const Accumulator<kRows, kColumns>& accumulator, int row, int column) {
  Fragment f;
  UNROLL for (int square = 0; square < 4; ++square) {
    const float* pair = &accumulator.values[row / 8 + square % 2][column / kQuad + square / 2 * 2];
    f.squares[square] = bf16_pair(pair[0], pair[1]);
  }
  return f;
}

// The 16 x 16 part of `sum` at (row, column) += a b.
template <int kRows, int kColumns>
DEVICE void mma(Accumulator<kRows, kColumns>& sum, int row, int column, const Fragment& a, const Fragment& b) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float* top = &sum.values[row / 8][column / kQuad + 2 * half];
    float* bottom = &sum.values[row / 8 + 1][column / kQuad + 2 * half];
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
        : "r"(a.squares[0]), "r"(a.squares[1]), "r"(a.squares[2]), "r"(a.squares[3]), "r"(b.squares[2 * half]),
          "r"(b.squares[2 * half + 1]));
  }
}

// The dot products of kRows vectors of `left` with kColumns of `right`.
template <int kRows, int kColumns, int kSize, class Layout>
DEVICE Accumulator<kRows, kColumns> dot_products(Tile<Bf16, kSize, Layout> left, Tile<Bf16, kSize, Layout> right) {
  Accumulator<kRows, kColumns> result{};
  UNROLL for (int k = 0; k < kSize; k += 16) {
    Fragment a[kRows / 16];
    UNROLL for (int row = 0; row < kRows; row += 16) a[row / 16] = load_fragment<Role::kLeftRows>(left, row, k);
    UNROLL for (int column = 0; column < kColumns; column += 16) {
      const Fragment b = load_fragment<Role::kRightColumns>(right, column, k);
      UNROLL for (int row = 0; row < kRows; row += 16) mma(result, row, column, a[row / 16], b);
    }
  }
  return result;
}

template <int kRows, int kColumns, int kSize>
DEVICE Accumulator<kRows, kColumns> dot_products(Tile<float, kSize> left, Tile<float, kSize> right) {
  Accumulator<kRows, kColumns> result{};
#pragma unroll 2
  for (int k = 0; k < kSize; k += 4) {
    result.for_each([&](float& sum, int r, int c) {
      const Pack<float> a = load(left.at(result.row(r), k));
      const Pack<float> b = load(right.at(result.column(c), k));
      UNROLL for (int i = 0; i < 4; ++i) sum = fmaf(a[i], b[i], sum);
    });
  }
  return result;
}

// Adds to each row of `sum` the kDepth vectors of `tile`, weighted by that row of `weights`.
template <int kRows, int kDepth, int kSize, class Layout>
DEVICE void add_weighted(Accumulator<kRows, kSize>& sum, const Accumulator<kRows, kDepth>& weights,
                         Tile<Bf16, kSize, Layout> tile) {
  UNROLL for (int k = 0; k < kDepth; k += 16) {
    Fragment a[kRows / 16];
    UNROLL for (int row = 0; row < kRows; row += 16) a[row / 16] = round_to_fragment(weights, row, k);
    UNROLL for (int column = 0; column < kSize; column += 16) {
      const Fragment b = load_fragment<Role::kRightRows>(tile, k, column);
      UNROLL for (int row = 0; row < kRows; row += 16) mma(sum, row, column, a[row / 16], b);
    }
  }
}

template <int kRows, int kDepth, int kSize>
DEVICE void add_weighted(Accumulator<kRows, kSize>& sum, const Accumulator<kRows, kDepth>& weights,
                         Tile<float, kSize> tile) {
  // Each lane of a quad in turn lends the others its weights.
#pragma unroll 1
  for (int lender = 0; lender < kQuad; ++lender) {
    UNROLL for (int k = 0; k < weights.kOwnColumns; ++k) {
      const auto weight =
          Floats<kRows / 8>::from([&](int r) { return __shfl_sync(kAllLanes, weights.values[r][k], lender, kQuad); });
      const int vector = k / 2 * 8 + lender * 2 + k % 2;
      UNROLL for (int c = 0; c < sum.kOwnColumns; c += 2) {
        const Pack<float, 2> pair = load<2>(tile.at(vector, sum.column(c)));
        UNROLL for (int r = 0; r < sum.kOwnRows; ++r) {
          sum.values[r][c] = fmaf(weight[r], pair[0], sum.values[r][c]);
          sum.values[r][c + 1] = fmaf(weight[r], pair[1], sum.values[r][c + 1]);
        }
      }
    }
  }
}

}  // namespace trainer::cuda
