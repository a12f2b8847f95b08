// When a launch saves and leaves although its run has not finished.
#pragma once

#include <optional>
#include <string>

#include "base/files.h"

namespace trainer {

// Reads "3h50m" or a number of seconds, and Slurm's forms that have a colon or days. Throws InputError.
double parse_time_limit(const std::string& text);
// The seconds from now after which a launch should leave, so that it has saved before Slurm ends its job.
std::optional<double> time_limit_of_job();

// From now on the launch heeds the limit and OUTPUT/STOP. Call it before any other thread is started.
void heed_stop_requests(std::optional<double> seconds, int time_limit_status, const fs::path& output);
// The exit status of a launch that one of the two has stopped, for as long as the file has not been removed.
int status_of_stop();

}  // namespace trainer
