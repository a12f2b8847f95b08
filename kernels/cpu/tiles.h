// Products and copies of matrices that fit in the first-level cache. At that size a GEMM library spends too much of its
// time allocating and packing. Compiled once for each target.
#if defined(TRAINER_CPU_TILES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINER_CPU_TILES_H
#undef TRAINER_CPU_TILES_H
#else
#define TRAINER_CPU_TILES_H
#endif

#include <cstdint>

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {

// A row-major matrix inside a larger one.
struct Tile {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Tile from(int64_t first_row, int64_t first_column) const { return {row(first_row) + first_column, stride}; }
};

// The left side of a product is read one element at a time, so it may lie either way round and have any size.
struct LeftFactor {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;

  LeftFactor from(int64_t first_row) const { return {data + first_row * row_stride, row_stride, depth_stride}; }
};

inline LeftFactor as_is(Tile tile) { return {tile.data, tile.stride, 1}; }
inline LeftFactor transposed(Tile tile) { return {tile.data, 1, tile.stride}; }

struct ProductShape {
  int64_t rows;
  int64_t columns;  // a multiple of kLanes
  int64_t depth;
};

// The sums of a block stay in registers, with room left for one row of the right side and one element of the left.
inline constexpr int kBlockRows = 4;
inline constexpr int kBlockVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 3;

template <int kRows, int kVectors>
HWY_INLINE void multiply_block(Tile out, bool accumulate, LeftFactor left, Tile right, int64_t depth) {
  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[r][v] = accumulate ? load(out.row(r) + v * kLanes) : splat(0);
  }
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(left.data[r * left.row_stride + k * left.depth_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[r][v] = MulAdd(factor, load(right.row(k) + v * kLanes), sums[r][v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(sums[r][v], out.row(r) + v * kLanes);
  }
}

// out (+)= left right, in strips of kVectors vectors and then in narrower ones.
template <int kVectors = kBlockVectors>
HWY_NOINLINE void multiply(Tile out, bool accumulate, LeftFactor left, Tile right, ProductShape shape) {
  int64_t column = 0;
  for (; column + kVectors * kLanes <= shape.columns; column += kVectors * kLanes) {
    const Tile strip = right.from(0, column);
    int64_t row = 0;
    for (; row + kBlockRows <= shape.rows; row += kBlockRows) {
      multiply_block<kBlockRows, kVectors>(out.from(row, column), accumulate, left.from(row), strip, shape.depth);
    }
    for (; row < shape.rows; ++row) {
      multiply_block<1, kVectors>(out.from(row, column), accumulate, left.from(row), strip, shape.depth);
    }
  }
  if constexpr (kVectors > 1) {
    if (column == shape.columns) return;
    shape.columns -= column;
    multiply<kVectors - 1>(out.from(0, column), accumulate, left, right.from(0, column), shape);
  }
}

// to (+)= from * factor
inline void copy_scaled(Tile to, bool accumulate, Tile from, int64_t rows, int64_t columns, float factor) {
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(columns, [&](auto at) HWY_ATTR {
      at.set(to.row(row), MulAdd(at.get(from.row(row)), splat(factor), accumulate ? at.get(to.row(row)) : splat(0)));
    });
  }
}

#if HWY_TARGET == HWY_SCALAR
inline constexpr int64_t kSquare = 1;
HWY_INLINE void transpose_square(Tile to, Tile from) { *to.data = *from.data; }
#else
inline constexpr int64_t kSquare = 4;
HWY_INLINE void transpose_square(Tile to, Tile from) {
  const hn::FixedTag<float, kSquare> four;
  const auto row = [&](int index) HWY_ATTR { return hn::LoadU(four, from.row(index)); };
  const auto even_left = hn::InterleaveLower(four, row(0), row(2));
  const auto odd_left = hn::InterleaveLower(four, row(1), row(3));
  const auto even_right = hn::InterleaveUpper(four, row(0), row(2));
  const auto odd_right = hn::InterleaveUpper(four, row(1), row(3));
  hn::StoreU(hn::InterleaveLower(four, even_left, odd_left), four, to.row(0));
  hn::StoreU(hn::InterleaveUpper(four, even_left, odd_left), four, to.row(1));
  hn::StoreU(hn::InterleaveLower(four, even_right, odd_right), four, to.row(2));
  hn::StoreU(hn::InterleaveUpper(four, even_right, odd_right), four, to.row(3));
}
#endif

// `from` is rows x columns.
inline void transpose(Tile to, Tile from, int64_t rows, int64_t columns) {
  const int64_t square_rows = rows - rows % kSquare;
  const int64_t square_columns = columns - columns % kSquare;
  for (int64_t r = 0; r < square_rows; r += kSquare) {
    for (int64_t c = 0; c < square_columns; c += kSquare) transpose_square(to.from(c, r), from.from(r, c));
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = r < square_rows ? square_columns : 0; c < columns; ++c) to.row(c)[r] = from.row(r)[c];
  }
}

}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
