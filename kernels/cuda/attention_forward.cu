#include "kernels/cuda/attention_forward.cuh"
#include "kernels/cuda/hopper/attention.h"

namespace trainer::cuda {
namespace {

// With 32 queries to a warp, each fragment of keys or values that it loads feeds four products; with 16, shared memory
// could not keep up with the tensor cores. The step is as long as the registers allow.
template <class T, int kSize>
struct ForwardTiling : Tiling<T, kSize, 4, 32, (kSize <= 96 ? 64 : 32), (kSize <= 96 ? 64 : 32)> {};

template <int kSize>
struct ForwardTiling<float, kSize> : Tiling<float, kSize, 4, 16, (kSize <= 96 ? 32 : 16), (kSize <= 96 ? 32 : 16)> {};

// The largest heads fill a consumer card's shared memory with these.
template <>
struct ForwardTiling<Bf16, 256> : Tiling<Bf16, 256, 8, 16, 16, 16> {};

template <>
struct ForwardTiling<float, 256> : Tiling<float, 256, 4, 16, 8, 8> {};

}  // namespace

void attention(Stream& stream, const Attention& op) {
  with_element_type(op.qkv, {op.out}, [&]<class T>(T) {
    if (hopper::has_attention(stream, op)) return hopper::attention(stream, op);
    with_head_size(op.heads.size,
                   [&]<class Size>(Size) { launch_attention<ForwardTiling<T, Size::value>>(stream, op); });
  });
}

}  // namespace trainer::cuda
