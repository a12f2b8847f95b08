#include "kernels/cuda/launchers.h"
#include "kernels/decoding.h"

namespace trainer::cuda {

std::unique_ptr<Decoding> make_decoding(Stream& /*stream*/) { return std::make_unique<Decoding>(); }

}  // namespace trainer::cuda
