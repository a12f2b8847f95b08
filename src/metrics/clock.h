#pragma once

#include <algorithm>
#include <cmath>

#include "metrics/statistics.h"

namespace trainer {

// How far the whole job has come. It advances from reduced totals alone.
struct Clock {
  int64_t step = 0;
  int64_t updates = 0;
  int64_t skipped = 0;  // updates whose gradient was not finite
  Counts counts;

  void advance(const Totals& totals) {
    ++step;
    updates += std::ssize(totals.gradient_norms());
    skipped += std::ranges::count_if(totals.gradient_norms(), [](double norm) { return !std::isfinite(norm); });
    counts += totals.counts();
  }
};

}  // namespace trainer
