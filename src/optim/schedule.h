// Learning-rate schedules, by the names and formulas of transformers and diffusers.
#pragma once

#include <functional>

#include "base/options.h"

namespace trainer {

// All that a schedule may know of the run. The number of ranks is not part of it.
struct Horizon {
  int64_t updates = 0;
  std::function<int64_t(const Length&)> updates_in;  // from the start of the run
  std::function<int64_t(const Length&)> updates_in_last;
};

// The rate of the update that follows `done` others.
using Schedule = std::function<double(int64_t done)>;
using ScheduleOptions = std::function<Schedule(const Horizon&)>;

ScheduleOptions read_schedule_options(Section schedule, double peak);

}  // namespace trainer
