// The activation functions. Every kernel takes them from here, so that all make the same bits of the same input.
#pragma once

#include "kernels/cuda/pack.cuh"

namespace trainer::cuda {

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + exponential(-x)); }

// An activation takes kInputs values, which lie a whole output's width apart, and has a slope for each.

// As (1 + tanh(u)) / 2 = sigmoid(2 u). The hardware's own tanh has only 11 good bits.
struct Gelu {
  static constexpr int kInputs = 1;
  static constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = 0.044715F * kLinear;

  static DEVICE float gate(float x) { return sigmoid(x * (kLinear + kCubic * x * x)); }
  static DEVICE float value(Floats<1> x) { return x[0] * gate(x[0]); }
  static DEVICE Floats<1> slopes(Floats<1> x) {
    const float open = gate(x[0]);
    return {open + x[0] * open * (1 - open) * (kLinear + 3 * kCubic * x[0] * x[0])};
  }
};

struct SwiGlu {
  static constexpr int kInputs = 2;

  static DEVICE float value(Floats<2> x) { return x[0] * sigmoid(x[0]) * x[1]; }
  static DEVICE Floats<2> slopes(Floats<2> x) {
    const float open = sigmoid(x[0]);
    return {x[1] * open * (1 + x[0] * (1 - open)), x[0] * open};
  }
};

struct GeGlu {
  static constexpr int kInputs = 2;

  static DEVICE float value(Floats<2> x) { return Gelu::value({x[0]}) * x[1]; }
  static DEVICE Floats<2> slopes(Floats<2> x) { return {x[1] * Gelu::slopes({x[0]})[0], Gelu::value({x[0]})}; }
};

struct Relu {
  static constexpr int kInputs = 1;

  static DEVICE float value(Floats<1> x) { return x[0] < 0 ? 0 : x[0]; }
  static DEVICE Floats<1> slopes(Floats<1> x) { return {x[0] > 0 ? 1.0F : 0.0F}; }
};

struct Tanh {
  static constexpr int kInputs = 1;

  static DEVICE float value(Floats<1> x) { return tanhf(x[0]); }
  static DEVICE Floats<1> slopes(Floats<1> x) { return {1 - value(x) * value(x)}; }
};

struct Sigmoid {
  static constexpr int kInputs = 1;

  static DEVICE float value(Floats<1> x) { return sigmoid(x[0]); }
  static DEVICE Floats<1> slopes(Floats<1> x) { return {value(x) * (1 - value(x))}; }
};

}  // namespace trainer::cuda
