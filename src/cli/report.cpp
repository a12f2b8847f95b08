#include "cli/commands.h"
namespace trainer {
void report_command(const ReportArguments&) {}
}  // namespace trainer
