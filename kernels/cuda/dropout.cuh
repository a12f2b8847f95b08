#pragma once

#include "kernels/cuda/pack.cuh"

namespace trainer::cuda {

// Dropout, with its constants worked out on the host.
class Mask {
 public:
  explicit Mask(const Dropout& dropout)
      : places_(dropout.rate > 0 ? dropout.places.data<int32_t>() : nullptr),
        key_(dropout.key),
        threshold_(dropout.threshold()),
        scale_(1 / (1 - dropout.rate)) {}

  // `pack` holds a token's elements from `column` on.
  template <class T, int N>
  DEVICE Floats<N> apply(const Pack<T, N>& pack, int token, int column) const {
    if (places_ == nullptr) return Floats<N>::from([&](int i) { return pack[i]; });
    const uint64_t token_key = random_bits(key_, places_[token]);
    return Floats<N>::from(
        [&](int i) { return Dropout::keeps(token_key, column + i, threshold_) ? pack[i] * scale_ : 0.0F; });
  }

 private:
  const int32_t* places_;  // null: keep everything
  uint64_t key_;
  uint32_t threshold_;
  float scale_;
};

}  // namespace trainer::cuda
