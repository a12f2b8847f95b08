#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/decoding.h"

namespace trainer::cuda {

void draw_tokens(Stream& stream, const DrawTokens& op);

}  // namespace trainer::cuda
