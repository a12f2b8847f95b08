// Turns lengths into steps, and steps into samples. It cannot see the number of ranks.
#pragma once

#include "base/length.h"
#include "data/order.h"

namespace trainer {

class Timeline {
 public:
  struct Sizes {
    int64_t samples = 0;  // in the data
    int64_t global = 0;
    int64_t mini = 0;
    int64_t seq_len = 0;
    bool keep_tail = true;
    int64_t iterations = 1;  // updates that each mini-batch makes
  };

  Timeline(const Sizes& sizes, const Length& duration);

  int64_t total_steps() const { return total_steps_; }
  int64_t steps_per_epoch() const { return steps_per_epoch_; }
  int64_t seq_len() const { return sizes_.seq_len; }
  int64_t steps_in(const Length& length) const;
  // Of the first `steps` steps.
  int64_t updates_in(int64_t steps) const;
  double epochs_in(int64_t steps) const;
  // The samples of the step that follows `steps_done` others.
  Stretch stretch(int64_t steps_done) const;

 private:
  double steps_for_samples(int64_t samples) const;

  Sizes sizes_;
  int64_t epoch_samples_;
  int64_t steps_per_epoch_;
  int64_t total_steps_ = 0;
};

}  // namespace trainer
