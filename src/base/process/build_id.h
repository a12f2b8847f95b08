#pragma once

#include <string>

namespace trainer {

// Tells this binary, with the libraries for matrix products that it has loaded, from any other. Installing or stripping
// it changes nothing.
std::string build_id();

}  // namespace trainer
