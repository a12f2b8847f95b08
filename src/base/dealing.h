#pragma once

#include <algorithm>
#include <vector>

namespace trainer {

// Gives each piece of work in turn to whoever has least so far.
class Dealer {
 public:
  explicit Dealer(int workers) : loads_(workers) {}

  int deal(double cost) {
    const auto idlest = std::ranges::min_element(loads_);
    *idlest += cost;
    return static_cast<int>(idlest - loads_.begin());
  }

 private:
  std::vector<double> loads_;
};

}  // namespace trainer
