// What a plan must know of the GPU back end, even in a build without it.
#pragma once

#include <array>
#include <cstdint>

namespace trainer::cuda {

// Every row then starts at a multiple of 16 bytes.
inline constexpr int64_t kWidthMultiple = 8;
inline constexpr std::array kHeadSizes = {32, 64, 80, 96, 128, 256};

// Of the size that NVIDIA recommends for Hopper.
inline constexpr int64_t kMatmulWorkspaceBytes = 32 << 20;
// For the parts of the column sums that are finished together: those of a block or two, at usual sizes.
inline constexpr int64_t kPendingSumBytes = 32 << 20;

}  // namespace trainer::cuda
