#pragma once

#include <variant>

#include "cli/commands.h"

namespace trainer {

struct Invocation {
  enum class Command : uint8_t { kTrain, kPlan, kEval };

  Command command = Command::kTrain;
  Arguments arguments;
};

// A command to run, or the text that --help or --version asked for. Throws InputError.
std::variant<Invocation, std::string> parse_command_line(int argc, char** argv);

}  // namespace trainer
