// The operations of kernels/experts.h on the CPU.
#pragma once

#include <memory>
#include <span>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/team.h"
#include "kernels/experts.h"

namespace trainer::cpu {

// `operands` is as for a linear layer, and is read at each product.
std::unique_ptr<Experts> make_experts(const Team& team, const DType& operands);

// These lie beside their dense kin, in matmul.cpp and activation.cpp. The products share one round of tasks.
void multiply_all(const Team& team, std::span<const Gemm> products, DType operands);
void weighted_swiglu(const Team& team, const WeightedSwiGlu& op);
void weighted_swiglu_backward(const Team& team, const WeightedSwiGluBackward& op);

}  // namespace trainer::cpu
