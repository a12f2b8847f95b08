// What Linux says about this machine. `root` is where /proc and /sys are found.
#pragma once

#include <cstdint>
#include <string>

namespace trainer::cpu {

std::string processor_name(const std::string& root = "/");

// The bytes that this process could still take without swapping, and without passing the limit of any control group
// that it is in.
int64_t available_memory(const std::string& root = "/");

}  // namespace trainer::cpu
