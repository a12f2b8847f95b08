#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "train/config.h"

namespace trainer {

void schema_command() { fmt::print("{}\n", to_text(survey_config().schema(), 2)); }

}  // namespace trainer
