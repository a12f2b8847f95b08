// Tells a run's algorithms of each event, in their order.
#pragma once

#include <algorithm>

#include "train/engine.h"

namespace trainer {

class Events {
 public:
  explicit Events(Engine& engine) : engine_(engine) {}

  template <class Event, class... Arguments>
  void fire(int64_t steps_done, Event event, Arguments&&... arguments) const {
    for (const auto& algorithm : engine_.algorithms) (*algorithm.*event)(moment(steps_done), arguments...);
  }

  bool end_the_run(int64_t steps_done) const {
    return std::ranges::any_of(engine_.algorithms, [&](const auto& algorithm) {
      return algorithm->ends_run(moment(steps_done), engine_.notebook);
    });
  }

 private:
  Moment moment(int64_t steps_done) const { return {*engine_.recipe.timeline, engine_.recipe.config.seed, steps_done}; }

  Engine& engine_;
};

}  // namespace trainer
