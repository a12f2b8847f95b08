// The operations of kernels/operations.h on the CPU. Scratch sizes are in floats.
#pragma once

#include <cstdint>

#include "kernels/algebra.h"
#include "kernels/backend.h"
#include "kernels/cpu/team.h"

namespace trainer::cpu {

struct AddSquares {
  Tensor sum;
  Tensor x;
};

struct Convert {
  Tensor to;
  Tensor from;
};

void embed(const Team& team, const Embed& op);
void embed_backward(const Team& team, const EmbedBackward& op);

void multiply(const Team& team, const Product& op);
// `operands` is fp32, or bf16 for factors that are rounded to that.
void linear(const Team& team, const Linear& op, DType operands);
void linear_backward(const Team& team, const LinearBackward& op, DType operands);

int64_t norm_scratch(const Workload& workload);
void add_norm(const Team& team, const AddNorm& op);
void add_norm_backward(const Team& team, const AddNormBackward& op);

int64_t activation_scratch(const Workload& workload);
void activate(const Team& team, const Activate& op);
void activate_backward(const Team& team, const ActivateBackward& op);

int64_t rotary_scratch(const Workload& workload);
void rope(const Team& team, const Rope& op);
void rope_backward(const Team& team, const RopeBackward& op);

int64_t attention_scratch_per_thread(const Heads& heads);
void attention(const Team& team, const Attention& op);
void attention_backward(const Team& team, const AttentionBackward& op);

void cross_entropy(const Team& team, const CrossEntropy& op);
void softmax_stats(const Team& team, const SplitCrossEntropy& op);
void split_cross_entropy(const Team& team, const SplitCrossEntropy& op);

void add_parts(const Team& team, const Tensor& total, const Tensor& parts);

void add_squares(const Team& team, const AddSquares& op);
void update(const Team& team, const Update& op);
void add_fixed_point(const Team& team, const AddFixedPoint& op);
void add_hash(const Team& team, const AddHash& op);
void convert(const Team& team, const Convert& op);

std::unique_ptr<Decoding> make_decoding(const Team& team);
std::unique_ptr<FamilyOperations> make_family_operations(const Team& team);
std::unique_ptr<MatrixAlgebra> make_algebra(const Team& team);
std::unique_ptr<Objectives> make_objectives(const Team& team);
std::unique_ptr<Stopwatch> make_stopwatch();

}  // namespace trainer::cpu
