// What the .cu files offer: a function that queues each operation, and the scratch memory that it may ask for.
#pragma once

#include <array>

#include "kernels/backend.h"
#include "kernels/cuda/stream.h"

namespace trainer::cuda {

// Every row then starts at a multiple of 16 bytes.
inline constexpr int64_t kWidthMultiple = 8;
inline constexpr std::array kHeadSizes = {32, 64, 80, 96, 128};

void embed(Stream& stream, const Embed& op);
void embed_backward(Stream& stream, const EmbedBackward& op);
ScratchSize embedding_scratch(const Workload& workload);

// Sets each row of `out` to `bias`.
void spread_bias(Stream& stream, const Tensor& out, const Tensor& bias);
void bias_backward(Stream& stream, const LinearBackward& op);
ScratchSize bias_scratch(const Workload& workload);

void add_norm(Stream& stream, const AddNorm& op);
void add_norm_backward(Stream& stream, const AddNormBackward& op);
ScratchSize norm_scratch(const Workload& workload);

void activate(Stream& stream, const Activate& op);
void activate_backward(Stream& stream, const ActivateBackward& op);
ScratchSize activation_scratch(const Workload& workload);

void rotate(Stream& stream, const Rotate& op);
void rotate_backward(Stream& stream, const RotateBackward& op);
ScratchSize rotary_scratch(const Workload& workload);

void attention(Stream& stream, const Attention& op);
void attention_backward(Stream& stream, const AttentionBackward& op);
ScratchSize attention_scratch(const Workload& workload);

void cross_entropy(Stream& stream, const CrossEntropy& op);

void add_squares(Stream& stream, const Tensor& sum, const Tensor& x);
void update(Stream& stream, const Update& op);
void add_fixed_point(Stream& stream, const AddFixedPoint& op);
void add_hash(Stream& stream, const AddHash& op);
void convert(Stream& stream, const Tensor& to, const Tensor& from);

}  // namespace trainer::cuda
