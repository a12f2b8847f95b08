// Attention on Hopper's larger tensor-core instructions.
#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/operations.h"

namespace trainer::cuda {

struct BackwardScratch;

namespace hopper {

// A soft cap keeps the backward pass's products from running under its softmax. So only the kernels for the heads that
// Gemma 2 mostly has take one, and for other heads it is left to those that every GPU runs.
constexpr bool takes_cap(int64_t head_size) { return head_size == 256; }

inline bool has_attention(const Stream& stream, const Attention& op) {
  const int64_t size = op.heads.size;
  return stream.is_hopper() && op.qkv.dtype == DType::kBf16 && (size == 64 || size == 128 || size == 256) &&
         (op.soft_cap <= 0 || takes_cap(size));
}

void attention(Stream& stream, const Attention& op);
// What that runs with Experiment::kWideAttention, for heads of 64 or 128 without a window.
void wide_attention(Stream& stream, const Attention& op);
// Leaves the key shares for the caller to add up.
void attention_backward(Stream& stream, const AttentionBackward& op, const BackwardScratch& scratch);

}  // namespace hopper
}  // namespace trainer::cuda
