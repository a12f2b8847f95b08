#include "cli/commands.h"
namespace trainer {
void sample_command(const SampleArguments&) {}
}  // namespace trainer
