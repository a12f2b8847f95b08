#pragma once

#include <string>
#include <vector>

namespace trainer {

// The words of a command line as a record may keep them: without the secrets of URLs, or a reward program's arguments.
std::vector<std::string> public_command(std::vector<std::string> words);

}  // namespace trainer
