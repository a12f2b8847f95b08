#include "kernels/cuda/attention_backward.cuh"
#include "kernels/cuda/hopper/attention.h"

namespace trainer::cuda {
namespace {

// A warp that owns keys holds two results, so only small heads leave it the registers for 32 of them.
template <class T, int kSize>
struct BackwardTiling : Tiling<T, kSize, 4, (kSize <= 64 ? 32 : 16), (kSize <= 96 ? 64 : 32), 32> {};

template <int kSize>
struct BackwardTiling<float, kSize> : Tiling<float, kSize, (kSize <= 96 ? 4 : 2), 16, (kSize <= 64 ? 32 : 16), 16> {};

// The largest heads fill a consumer card's shared memory with these.
template <>
struct BackwardTiling<Bf16, 256> : Tiling<Bf16, 256, 4, 16, 16, 16, Permuted<Bf16, 256>> {};

template <>
struct BackwardTiling<float, 256> : Tiling<float, 256, 2, 16, 8, 8> {};

constexpr int kAddingThreads = 256;

// Each thread adds up one pack of the keys' and values' gradients.
template <class T>
__global__ void __launch_bounds__(kAddingThreads)
    add_key_shares_kernel(const Tensor d_qkv, const KeyShares shares, const Tensor largest) {
  await_earlier_kernels();
  const int index = (blockIdx.x * kAddingThreads + threadIdx.x) * kPackSize<T>;
  Amax<T> amax(largest);
  if (index < shares.tokens * shares.width) {
    Floats<kPackSize<T>> sum{};
#pragma unroll 4
    for (int share = 0; share < shares.count; ++share) {
      UNROLL for (int i = 0; i < kPackSize<T>; i += 4) {
        const Pack<float> term = load(shares.at(share, 0) + index + i);
        UNROLL for (int j = 0; j < 4; ++j) sum[i + j] += term[j];
      }
    }
    store(element<T>(d_qkv, index / shares.width, d_qkv.cols - shares.width + index % shares.width), sum);
    amax.see(sum);
  }
  amax.raise_by_block();
}

// Sharing stops at this many floats of partial gradients, which come to enough blocks for a large GPU and still fit in
// its L2 cache.
constexpr int64_t kMostShareFloats = 6 << 20;

int64_t key_value_width(const Heads& heads) { return 2 * heads.key_value * heads.size; }

int64_t delta_floats(int64_t tokens, const Heads& heads) { return round_up(tokens * heads.query, kPackSize<float>); }

// The deltas, and then the shares. It is enough for any smaller number of tokens too.
ScratchSize scratch_for(int64_t tokens, const Heads& heads) {
  const int64_t one_for_each_head = heads.query > heads.key_value ? 2 * tokens * heads.out_width() : 0;
  return {.floats = delta_floats(tokens, heads) + std::min(one_for_each_head, kMostShareFloats)};
}

BackwardScratch take_scratch(Stream& stream, int64_t tokens, const Heads& heads) {
  float* floats = stream.scratch(scratch_for(tokens, heads)).floats;
  const int64_t width = key_value_width(heads);
  const int64_t count = std::clamp<int64_t>(kMostShareFloats / (tokens * width), 1, heads.query / heads.key_value);
  return {floats,
          {floats + delta_floats(tokens, heads), static_cast<int>(count), static_cast<int>(tokens),
           static_cast<int>(width)}};
}

// Each row leaves as many parts as the longest has tiles, and a part moves as many bytes as four tokens in bf16. So
// with many short rows a pass over the gradients is the cheaper way to the bias's.
template <class T>
bool has_few_bias_parts(const Attention& op, const KeyShares& shares) {
  const int64_t tiles = op.rows.count() * ceil_div(op.rows.longest, kLeastOwned<T>);
  const int64_t floats = tiles * std::max(op.heads.out_width(), int64_t{shares.count} * shares.width);
  return 4 * tiles <= op.qkv.rows && floats * size_of(DType::kF32) <= kPendingSumBytes;
}

template <class T>
void launch_gradients(Stream& stream, const AttentionBackward& op, const BackwardScratch& scratch) {
  if (hopper::has_attention(stream, op.forward)) {
    hopper::attention_backward(stream, op, scratch);
  } else {
    with_head_size(op.forward.heads.size, [&]<class Size>(Size) {
      launch_query_gradient<BackwardTiling<T, Size::value>>(stream, op, scratch);
      launch_key_gradient<BackwardTiling<T, Size::value>>(stream, op, scratch);
    });
  }
  if (scratch.shares.count == 1) return;
  const dim3 blocks(ceil_div(op.forward.qkv.rows * scratch.shares.width, kAddingThreads * kPackSize<T>));
  stream.launch_early("add_key_shares", add_key_shares_kernel<T>, {blocks, kAddingThreads}, op.d_qkv, scratch.shares,
                      op.amax);
}

}  // namespace

void attention_backward(Stream& stream, const AttentionBackward& op) {
  if (op.angles && op.angles.cols != op.forward.heads.size) {
    unsupported("rotation within attention's backward pass for a part of a head, of size", op.angles.cols);
  }
  with_element_type(op.forward.qkv, {op.forward.out, op.d_out, op.d_qkv}, [&]<class T>(T) {
    const BackwardScratch scratch = take_scratch(stream, op.forward.qkv.rows, op.forward.heads);
    if (!op.d_bias || has_few_bias_parts<T>(op.forward, scratch.shares))
      return launch_gradients<T>(stream, op, scratch);
    AttentionBackward without_bias = op;
    without_bias.d_bias = {};
    launch_gradients<T>(stream, without_bias, scratch);
    bias_backward(stream, {.d_out = op.d_qkv, .x = {}, .weight = {}, .d_bias = op.d_bias, .accumulate = op.accumulate});
  });
}

ScratchSize attention_scratch(const Workload& workload) { return scratch_for(workload.tokens, workload.heads); }

}  // namespace trainer::cuda
