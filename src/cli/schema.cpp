#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "train/plug_ins.h"

namespace trainer {

void schema_command() { fmt::print("{}\n", to_text(survey_config(kPlugIns).schema(), 2)); }

}  // namespace trainer
