// The small cases of the operations in kernels/experts.h.
#pragma once

#include "doctor/trial.h"

namespace trainer::expert_cases {

void route(Trial& t);
void route_backward(Trial& t);
void grouped_product(Trial& t);
void grouped_gradient(Trial& t);
void weighted_swiglu(Trial& t);
void weighted_swiglu_backward(Trial& t);
void sum_choices(Trial& t);

}  // namespace trainer::expert_cases
