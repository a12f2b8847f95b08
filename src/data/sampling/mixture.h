// Which source each place of a run's one sample order draws from.
#pragma once

#include <optional>

#include "data/sampling/samples.h"

namespace trainer {

class Mixture {
 public:
  // The `number`-th sample ever taken from a source. Beyond its size, the source begins another pass.
  struct Draw {
    size_t source = 0;
    int64_t number = 0;
  };

  // Either all sources have a weight, or none has and each counts by its size.
  void add(Samples samples, std::optional<double> weight = std::nullopt);

  // The samples of an epoch: as many as the sources hold together.
  int64_t size() const { return starts_.back(); }
  const std::vector<Samples>& sources() const { return sources_; }
  bool has_weights() const { return !weights_.empty(); }
  // Sources take turns so evenly that, at any place, each has had its share but for a sample or two. Without weights
  // or `interleave`, they follow one another instead.
  Draw draw(int64_t epoch, int64_t position, bool interleave) const;
  // Equal for the same samples and weights, wherever the files lie.
  std::string fingerprint() const;

 private:
  std::vector<Samples> sources_;
  std::vector<int64_t> starts_{0};
  std::vector<double> weights_;
  std::vector<int64_t> shares_before_{0};  // running sums of the weights, as whole numbers
};

}  // namespace trainer
