#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/family_operations.h"

namespace trainer::cuda {

std::unique_ptr<FamilyOperations> make_family_operations(Stream& stream);

}  // namespace trainer::cuda
