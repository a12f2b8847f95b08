// The operations of kernels/experts.h on a GPU.
#pragma once

#include <memory>

#include "kernels/cuda/stream.h"
#include "kernels/experts.h"

namespace trainer::cuda {

std::unique_ptr<Experts> make_experts(Stream& stream);

void grouped_product(Stream& stream, const GroupedProduct& op);
void grouped_gradient(Stream& stream, const GroupedGradient& op);

// The same by `wgmma`, for bf16.
namespace hopper {
void grouped_product(Stream& stream, const GroupedProduct& op);
void grouped_gradient(Stream& stream, const GroupedGradient& op);
}  // namespace hopper

}  // namespace trainer::cuda
