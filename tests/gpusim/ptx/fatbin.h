#pragma once

#include <optional>
#include <string>

namespace gpusim {

struct PtxImage {
  std::string text;
  int architecture;
};

// The newest PTX in nvcc's container that a device of this architecture can run, if there is any.
std::optional<PtxImage> extract_ptx(const void* fatbin_wrapper, int architecture);

}  // namespace gpusim
