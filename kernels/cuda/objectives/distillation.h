#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/distillation.h"

namespace trainer::cuda {

void distillation_loss(Stream& stream, const DistillationLoss& op);

}  // namespace trainer::cuda
