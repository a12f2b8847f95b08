#pragma once

#include "kernels/cpu/team.h"
#include "kernels/distillation.h"

namespace trainer::cpu {

void distillation_loss(const Team& team, const DistillationLoss& op);

}  // namespace trainer::cpu
