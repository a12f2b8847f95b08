// What an update sends, and a rough estimate of its time, by which layouts are ranked. docs/layouts.md explains both.
#pragma once

#include "config/recipe.h"

namespace trainer {

class LayoutCost {
 public:
  // The recipe must outlive it.
  explicit LayoutCost(const Recipe& recipe);

  // Of the busiest rank, in a whole update. Sharded weights count as unquantized, and as gathered for both passes.
  int64_t bytes_to_other_replicas(const Layout& layout) const;
  int64_t bytes_to_host(const Layout& layout) const;  // as many come back

  // On a nominal machine, whatever the real one: so all ranks, and a plan made elsewhere, come to the same ranking.
  double seconds(const Layout& layout) const;

 private:
  int64_t busiest_share(const Layout& layout) const;

  const Config& config_;
  double trained_;  // parameters, as is the next
  double frozen_;
  double flops_per_token_;
  double tokens_of_overhead_;  // of a micro-batch
};

}  // namespace trainer
