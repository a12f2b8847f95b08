// Brings the ranks of a job together.
#pragma once

#include <memory>
#include <string>

#include "comm/launch/placement.h"

namespace trainer {

class Channel;
class FailureHandler;

// Returns when all ranks have arrived. Throws if rank 0 cannot listen or cannot be found; the absence of any other
// rank is for the channel's watchdog to report. A stop signal ends the process.
std::unique_ptr<Channel> meet(const Placement& placement, FailureHandler& failure_handler);

std::string random_job_name();

}  // namespace trainer
