// What may be shown or saved of a reward program's command, any argument of which may be a key.
#pragma once

#include <string>
#include <vector>

namespace trainer {

// The program, and the arguments that name a script.
std::vector<std::string> public_words(const std::vector<std::string>& command);
// Those, and unless they are all, a hash of the whole command, so that a change of it is still noticed.
std::vector<std::string> concealed(const std::vector<std::string>& command);
// Whether it is such a result, from which arguments are missing.
bool is_concealed(const std::vector<std::string>& command);

}  // namespace trainer
