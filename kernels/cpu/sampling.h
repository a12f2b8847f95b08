#pragma once

#include "kernels/cpu/team.h"
#include "kernels/decoding.h"

namespace trainer::cpu {

void draw_tokens(const Team& team, const DrawTokens& op);

}  // namespace trainer::cpu
