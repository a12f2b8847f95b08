#include "kernels/decoding.h"

#include "kernels/cpu/kernels.h"

namespace trainer::cpu {

std::unique_ptr<Decoding> make_decoding(const Team& /*team*/) { return std::make_unique<Decoding>(); }

}  // namespace trainer::cpu
