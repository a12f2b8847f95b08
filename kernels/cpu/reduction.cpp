#include "kernels/cpu/reduction.h"

#include <atomic>

#include "kernels/cpu/kernels.h"
#include "kernels/exact_sum.h"

namespace trainer::cpu {

void add_exactly(const Tensor& sum, float value) {
  const exact_sum::Term term = exact_sum::term_of(value);
  std::atomic_ref(sum.data<int64_t>()[term.slot]).fetch_add(term.amount, std::memory_order_relaxed);
}

void sum_rows(float* total, bool accumulate, const float* rows, int64_t count, int64_t width, int64_t stride) {
  if (!accumulate) std::fill_n(total, width, 0.0F);
  for (int64_t row = 0; row < count; ++row) {
#pragma omp simd
    for (int64_t column = 0; column < width; ++column) total[column] += rows[row * stride + column];
  }
}

void add_parts(const Team& team, const Tensor& total, const Tensor& parts) {
  team.for_pieces(total.size(), kTaskElements, [&](int64_t first, int64_t length) {
    sum_rows(total.data<float>() + first, false, parts.data<float>() + first, parts.rows, length, parts.cols);
  });
}

}  // namespace trainer::cpu
