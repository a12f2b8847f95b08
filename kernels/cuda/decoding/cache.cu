// Rotates a token's queries and keys, and stores its keys and values. There may be only one token, so all of its heads
// go at once: each has a team of a few lanes, as in rotary.cu.
#include <bit>

#include "kernels/cuda/decoding/launchers.h"
#include "kernels/cuda/rotary.cuh"

namespace trainer::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMostBlocks = 65535;  // along y

// Whether the token that comes a whole context later, and takes the same place, is of the same prompt.
DEVICE bool is_superseded(const AppendToCache& op, int token) {
  if (!present(op.prompts.positions) || token + op.cache.context >= op.qkv.rows) return false;
  return int_at(op.prompts.positions, token + op.cache.context) >= op.cache.context;
}

// Keys and values alike: `head` counts from the first key head.
template <class T>
DEVICE void store_in_cache(const AppendToCache& op, int token, int head, const Halves<T>& x) {
  const int cached_heads = op.heads.key_value;
  T* cache = static_cast<T*>(head < cached_heads ? op.cache.keys.address : op.cache.values.address);
  cache += int_at(op.positions, token) % static_cast<int>(op.cache.context) * op.heads.size + own_column<T>();
  const int first_slot = int_at(op.slots, token);
  const int copies = present(op.copies) ? int_at(op.copies, token) : 1;
#pragma unroll 1
  for (int slot = first_slot; slot < first_slot + copies; ++slot) {
    T* low = cache + op.cache.offset(op.heads, slot, head % cached_heads);
    store(low, x.low);
    store(low + op.heads.size / 2, x.high);
  }
}

// The heads before `first_head` need nothing done.
template <class T>
__global__ void __launch_bounds__(kThreads) append_kernel(const AppendToCache op, int first_head) {
  await_earlier_kernels();
  const int size = op.heads.size;
  const int queries = op.heads.query;
  const int rotated = queries + op.heads.key_value;
  const int heads = rotated + op.heads.key_value - first_head;
  const int total = op.qkv.rows * heads;
#pragma unroll 1
  for (int first = blockIdx.y * blockDim.y; first < total; first += gridDim.y * blockDim.y) {
    const int index = first + threadIdx.y;
    const Place<T> place{index / heads, first_head + index % heads, size, index < total && own_column<T>() < size / 2};
    Halves<T> x = place.read(op.qkv);
    const bool is_normed = present(op.q_weight);
    const float scale = is_normed ? place.norm_scale(x, op.eps) : 1;
    if (!place.has_work) continue;
    if ((is_normed || present(op.angles)) && place.head < rotated) {
      if (is_normed) x = x * scale * place.read_gain(op);
      if (present(op.angles)) x = x.turned(angles_at<T>(op.angles, int_at(op.positions, place.token)), 1);
      place.write(op.qkv, x);
    }
    if (place.head >= queries && !is_superseded(op, place.token))
      store_in_cache(op, place.token, place.head - queries, x);
  }
}

}  // namespace

void append_to_cache(Stream& stream, const AppendToCache& op) {
  if (turns_a_part(op.angles, op.heads)) {
    rope(stream,
         {op.qkv, op.heads, {{}, op.positions}, op.angles, op.q_weight, op.k_weight, op.eps, {}, op.weight_offset});
    AppendToCache rest = op;
    rest.angles = rest.q_weight = rest.k_weight = {};
    return append_to_cache(stream, rest);
  }
  with_element_type(op.qkv, {op.cache.keys, op.cache.values, op.q_weight, op.k_weight}, [&]<class T>(T) {
    const unsigned lanes = std::bit_ceil<unsigned>(op.heads.size / 2 / kPackSize<T>);
    const dim3 block(lanes, kThreads / lanes);
    const int64_t first_head = op.angles || op.q_weight ? 0 : op.heads.query;
    const int64_t teams = op.qkv.rows * (op.qkv.cols / op.heads.size - first_head);
    const dim3 grid(1, std::min(ceil_div(teams, block.y), kMostBlocks));
    stream.launch_early("append_to_cache", append_kernel<T>, {grid, block}, op, first_head);
  });
}

}  // namespace trainer::cuda
