#pragma once

#include <memory>

#include "kernels/backend.h"

namespace trainer::cuda {

// `device` is CUDA's number for the GPU that `info` describes; its free memory is filled in here.
std::unique_ptr<Backend> make_backend(int device, DeviceInfo info);

}  // namespace trainer::cuda
