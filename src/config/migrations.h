// Brings what an earlier format of run.json says into today's terms. tests/formats has runs of each.
#pragma once

#include "config/manifest.h"
#include "config/recipe.h"

namespace trainer {

// Adds the fields that run.json has gained since its `format_version`.
void upgrade_fields(Json& fields);

// The config that gives, with today's meaning of each key, what the checkpoint's gave then.
Json upgraded_identity(const Manifest& manifest, const Recipe& recipe);

}  // namespace trainer
