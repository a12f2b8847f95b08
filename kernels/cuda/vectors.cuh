// The layout of kernels on flat vectors: each block takes kNormBlock elements.
#pragma once

#include "kernels/cuda/reduce.cuh"

namespace trainer::cuda {

inline constexpr int kVectorThreads = 256;

inline LaunchShape vector_shape(int64_t size) { return {dim3(ceil_div(size, kNormBlock)), kVectorThreads}; }

// Calls `use(index, fetch(index))` for this thread's runs of N elements.
template <int N, class Fetch, class Use>
DEVICE void for_own_elements(int64_t size, Fetch fetch, Use use) {
  const int64_t start = blockIdx.x * kNormBlock;
  for_batches(
      threadIdx.x * N, min(size - start, kNormBlock), kVectorThreads * N, [&](int i) { return fetch(start + i); },
      [&](int i, const auto& fetched) { use(start + i, fetched); });
}

// The square root of an exact sum. The whole block must call, once.
DEVICE float root_of(const Tensor& sum) {
  __shared__ int64_t slots[exact_sum::kSlots];
  __shared__ float root;
  if (threadIdx.x < exact_sum::kSlots) slots[threadIdx.x] = *element<int64_t>(sum, threadIdx.x);
  __syncthreads();
  if (threadIdx.x == 0) root = sqrt(exact_sum::value_of(slots));
  __syncthreads();
  return root;
}

}  // namespace trainer::cuda
