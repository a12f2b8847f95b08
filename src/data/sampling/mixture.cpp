#include "data/sampling/mixture.h"

#include <algorithm>
#include <cmath>

namespace trainer {

void Mixture::add(Samples samples, std::optional<double> weight) {
  starts_.push_back(size() + samples.size());
  sources_.push_back(std::move(samples));
  if (!weight) return;
  weights_.push_back(*weight);
  const double largest = std::ranges::max(weights_);
  shares_before_ = {0};
  for (const double each : weights_) {
    shares_before_.push_back(shares_before_.back() + std::max<int64_t>(1, std::llround(each / largest * 0x1p40)));
  }
}

// The sources are halved again and again. Of the first n places that reach a group, its first half gets n times its
// share, rounded; so a place goes to the first half just when that count rises.
Mixture::Draw Mixture::draw(int64_t epoch, int64_t position, bool interleave) const {
  if (weights_.empty() && !interleave) {
    const size_t source = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
    return {source, epoch * sources_[source].size() + position - starts_[source]};
  }
  const std::vector<int64_t>& before = weights_.empty() ? starts_ : shares_before_;
  Draw draw{0, epoch * size() + position};
  for (size_t end = sources_.size(); end - draw.source > 1;) {
    const size_t middle = (draw.source + end) / 2;
    const auto first_halfs = [half = before[middle] - before[draw.source],
                              whole = before[end] - before[draw.source]](int64_t places) {
      return static_cast<int64_t>((static_cast<__int128>(places) * half + whole / 2) / whole);
    };
    const int64_t earlier = first_halfs(draw.number);
    if (first_halfs(draw.number + 1) > earlier) {
      end = middle;
      draw.number = earlier;
    } else {
      draw = {middle, draw.number - earlier};
    }
  }
  return draw;
}

std::string Mixture::fingerprint() const {
  Hasher hasher;
  for (const Samples& source : sources_) source.rows().identify(hasher);
  for (const int64_t share : shares_before_) hasher.add(share);
  return hasher.digest();
}

}  // namespace trainer
