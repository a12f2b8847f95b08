#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ptx/program.h"

namespace gpusim {

struct Launch {
  const Kernel* kernel;
  int device;
  std::array<uint32_t, 3> grid, block;
  uint64_t dynamic_shared_bytes;
  std::vector<uint8_t> parameters;
  bool starts_early;  // it may overlap the kernel before, until its threads wait for that
};

// Runs the blocks one after another, in ascending order.
void run_kernel(const Launch& launch);

}  // namespace gpusim
