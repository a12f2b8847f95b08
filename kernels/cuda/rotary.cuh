// A head as rotations see it. A team of a few lanes along x takes one, and a lane holds one pack from each half, so
// both elements of every pair.
#pragma once

#include "kernels/cuda/columns.cuh"

namespace trainer::cuda {

// A lane's elements of a head; zeros in a lane that has none.
template <class T>
struct Halves {
  static constexpr int kSize = kPackSize<T>;
  Floats<kSize> low;
  Floats<kSize> high;

  DEVICE Halves operator*(const Halves& other) const {
    return {Floats<kSize>::from([&](int i) { return low[i] * other.low[i]; }),
            Floats<kSize>::from([&](int i) { return high[i] * other.high[i]; })};
  }

  DEVICE Halves operator*(float factor) const {
    return {Floats<kSize>::from([&](int i) { return low[i] * factor; }),
            Floats<kSize>::from([&](int i) { return high[i] * factor; })};
  }

  DEVICE void operator+=(const Halves& other) {
    low += other.low;
    high += other.high;
  }

  // `angles` has cosines and sines for its halves. A `direction` of -1 turns back.
  DEVICE Halves turned(const Halves& angles, float direction) const {
    return {Floats<kSize>::from([&](int i) { return low[i] * angles.low[i] - direction * high[i] * angles.high[i]; }),
            Floats<kSize>::from([&](int i) { return high[i] * angles.low[i] + direction * low[i] * angles.high[i]; })};
  }
};

// This lane's angles, of a table that turns whole heads.
template <class T>
DEVICE Halves<T> angles_at(const Tensor& table, int position) {
  const float* cosines = element<float>(table, position, own_column<T>());
  Halves<T> angles;
  UNROLL for (int first = 0; first < kPackSize<T>; first += 4) {
    const Pack<float> low = load(cosines + first);
    const Pack<float> high = load(cosines + first + static_cast<int>(table.cols) / 2);
    UNROLL for (int i = 0; i < 4; ++i) {
      angles.low[first + i] = low[i];
      angles.high[first + i] = high[i];
    }
  }
  return angles;
}

// The halves of such a head are not its pairs, so it is turned by a kernel of its own.
inline bool turns_a_part(const Tensor& angles, const Heads& heads) { return angles && angles.cols < heads.size; }

// This lane's place in one head of one token. Lanes without work go through the motions, for the shuffles.
template <class T>
struct Place {
  int token;
  int head;
  int size;
  bool has_work;

  DEVICE Halves<T> read(const Tensor& matrix) const { return read_at(element<T>(matrix, token, head * size)); }

  // What the norm multiplies this head by, for a Rope or an AppendToCache.
  template <class Op>
  DEVICE Halves<T> read_gain(const Op& op) const {
    Halves<T> gain = read_at(static_cast<const T*>(head < op.heads.query ? op.q_weight.address : op.k_weight.address));
    const auto offset = Floats<kPackSize<T>>::from([&](int) { return op.weight_offset; });
    gain += {offset, offset};
    return gain;
  }

  DEVICE void write(const Tensor& matrix, const Halves<T>& halves) const {
    if (!has_work) return;
    T* low = element<T>(matrix, token, head * size + own_column<T>());
    store(low, halves.low);
    store(low + size / 2, halves.high);
  }

  DEVICE float head_mean(const Halves<T>& halves) const {
    float sum = 0;
    UNROLL for (int i = 0; i < kPackSize<T>; ++i) sum += halves.low[i] + halves.high[i];
    return across_lanes(sum, Sum{}, blockDim.x) / size;
  }

  DEVICE float norm_scale(const Halves<T>& x, float eps) const { return rsqrtf(head_mean(x * x) + eps); }

 private:
  DEVICE Halves<T> read_at(const T* start) const {
    const Pack<T> low = has_work ? load(start + own_column<T>()) : Pack<T>{};
    const Pack<T> high = has_work ? load(start + own_column<T>() + size / 2) : Pack<T>{};
    return {Floats<kPackSize<T>>::from([&](int i) { return low[i]; }),
            Floats<kPackSize<T>>::from([&](int i) { return high[i]; })};
  }
};

}  // namespace trainer::cuda
