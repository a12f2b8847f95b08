#pragma once

#include <variant>

#include "cli/commands.h"

namespace trainer {

struct Invocation {
  enum class Command : uint8_t { kTrain, kPlan, kEval };

  Command command = Command::kTrain;
  Arguments arguments;
};

// A command for ranks, one for a single process, or the text that --help or --version asked for.
using CommandLine = std::variant<Invocation, PrepareArguments, SampleArguments, ReportArguments, std::string>;

// Throws InputError.
CommandLine parse_command_line(int argc, char** argv);

}  // namespace trainer
