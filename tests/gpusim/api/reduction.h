// NCCL's arithmetic.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <span>

namespace gpusim {

size_t bytes_of(ncclDataType_t type);

// Folds the contribution of one rank into `total`. Ranks go in ascending order, from 0.
void reduce(ncclDataType_t type, ncclRedOp_t operation, int rank, int ranks, std::span<const uint8_t> part,
            uint8_t* total);

}  // namespace gpusim
