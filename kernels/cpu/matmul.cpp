// Linear layers. Each product is cut into blocks of its result, by shape alone, and one thread computes each block.
#include <algorithm>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/reduction.h"

namespace trainer::cpu {
namespace {

class Blocks {
 public:
  // The library packs both factors anew for every block, so blocks are kept few and near to square. Their number is a
  // power of two, as the number of threads tends to be.
  explicit Blocks(const Gemm& whole) : whole_(whole), rows_(whole.rows), columns_(whole.columns) {
    while (worth_halving()) {
      int64_t& side = rows_ >= columns_ ? rows_ : columns_;
      side = round_up(ceil_div(side, 2), kLineFloats);
    }
  }

  int64_t count() const { return ceil_div(whole_.rows, rows_) * across(); }
  int64_t first_column(int64_t index) const { return index % across() * columns_; }

  Gemm operator[](int64_t index) const {
    const int64_t row = index / across() * rows_;
    const int64_t column = first_column(index);
    Gemm block = whole_;
    block.out += row * whole_.out_stride + column;
    block.left.data += whole_.left.transposed ? row : row * whole_.left.stride;
    block.right.data += whole_.right.transposed ? column * whole_.right.stride : column;
    block.rows = std::min(rows_, whole_.rows - row);
    block.columns = std::min(columns_, whole_.columns - column);
    return block;
  }

 private:
  int64_t across() const { return ceil_div(whole_.columns, columns_); }

  bool worth_halving() const {
    const int64_t side = std::max(rows_, columns_);
    return side >= 768 || (count() < 8 && side >= 256) || (count() < 2 && side >= 64);
  }

  Gemm whole_;
  int64_t rows_;
  int64_t columns_;
};

Factor as_is(const Tensor& matrix) { return {matrix.data<float>(), matrix.cols, false}; }
Factor transposed(const Tensor& matrix) { return {matrix.data<float>(), matrix.cols, true}; }

Blocks product(const Tensor& out, Factor left, Factor right, int64_t depth, bool accumulate) {
  return Blocks({out.data<float>(), out.cols, left, right, out.rows, out.cols, depth, accumulate});
}

}  // namespace

void linear(const Team& team, const Linear& op) {
  const float* bias = op.bias.data<float>();
  const Blocks blocks = product(op.out, as_is(op.x), transposed(op.weight), op.x.cols, bias != nullptr);
  team.for_tasks(blocks.count(), [&](int64_t index, int) {
    const Gemm block = blocks[index];
    for (int64_t row = 0; bias != nullptr && row < block.rows; ++row) {
      std::copy_n(bias + blocks.first_column(index), block.columns, block.out + row * block.out_stride);
    }
    gemm(block);
  });
}

// The three gradients share one round of tasks, so that each fills the gaps that the others leave.
void linear_backward(const Team& team, const LinearBackward& op) {
  constexpr int64_t kBiasColumns = 256;
  const int64_t tokens = op.d_out.rows;
  const int64_t outputs = op.d_out.cols;
  const Blocks d_x = product(op.d_x, as_is(op.d_out), as_is(op.weight), outputs, false);
  const Blocks d_weight = product(op.d_weight, transposed(op.d_out), as_is(op.x), tokens, op.accumulate);
  const int64_t products = d_x.count() + d_weight.count();
  team.for_tasks(products + (op.d_bias ? ceil_div(outputs, kBiasColumns) : 0), [&](int64_t task, int) {
    if (task < products) return gemm(task < d_x.count() ? d_x[task] : d_weight[task - d_x.count()]);
    const int64_t first = (task - products) * kBiasColumns;
    sum_rows(op.d_bias.data<float>() + first, op.accumulate, op.d_out.data<float>() + first, tokens,
             std::min(kBiasColumns, outputs - first), outputs);
  });
}

}  // namespace trainer::cpu
