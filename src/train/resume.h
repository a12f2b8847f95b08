// Takes over a run's output folder, and finds where to go on from.
#pragma once

#include "comm/job.h"
#include "train/engine.h"

namespace trainer {

// Makes the folder and locks it against other jobs, for as long as the result lives. Only rank 0 gets one. Collective.
std::optional<File> claim_output(const fs::path& output, Job& job);

// The part of the recipe's identity that a resumed run must keep. With `exact`, that includes how it is computed.
Json lasting_identity(const Recipe& recipe, const Layout& layout, const DeviceInfo& device);

// The newest checkpoint whose files are all whole, if there is any. Damaged ones are announced and moved aside.
// Throws InputError if it is of another run, in any key but the `allowed` ones. Collective.
std::optional<Manifest> find_checkpoint(const fs::path& output, const Json& identity,
                                        const std::vector<std::string>& allowed, Job& job);

// Collective.
void load_checkpoint(const Manifest& manifest, Engine& engine);

}  // namespace trainer
