// The operations of a mixture of experts. See operations.h for the conventions. They need no scratch memory.
//
// Each of N tokens chooses K of E experts, and so has K of M = N K rows. The rows are sorted by expert, and within an
// expert by token. No token is dropped and no row is padding. Only the device knows how many rows an expert has.
#pragma once

#include "kernels/algebra.h"

namespace trainer {

// All but the weights are int32.
struct Routing {
  Tensor chosen;   // [N, K]: each token's experts, the likeliest first
  Tensor weights;  // [N, K] fp32: what each of them counts for
  Tensor rows;     // [N, K]: the row of each choice
  Tensor tokens;   // [M]: the token of each row
  Tensor starts;   // [E + 1]: expert e has rows starts[e] to starts[e + 1] - 1

  constexpr int64_t experts() const { return starts.rows - 1; }
};

// Each token chooses the experts with the largest logits, and the lower one of two that tie. A weight is the expert's
// probability under the softmax of all E logits. Whatever the logits are, a token has K different experts; a NaN among
// them makes its weights NaN.
struct Route {
  Routing routing;
  Tensor logits;            // [N, at least E] fp32
  bool normalises = false;  // whether a token's weights are then divided by their sum
  Tensor counts = {};       // [E] int64, optional: each expert's rows are added to it
};

// The gradient of the logits, which is zero in the padding. With `previous`, the loss gains for each token `balance`
// times the sum over the experts of previous[e] / sum(previous) times the probability of e. A sum of 0 adds nothing.
struct RouteBackward {
  Route forward;         // as it was run; its `counts` are not used
  Tensor d_logits;       // the shape of the logits, in the run's type
  Tensor d_weights;      // [N, K] fp32
  Tensor previous = {};  // [E] int64, optional
  float balance = 0;
};

// For each expert's rows, out = factor x weight^T or out += x weight^T; with `backward`, `weight` is not transposed.
// Neither block is transposed. The rules of ThinProduct hold for their places, and for rounding.
struct GroupedProduct {
  Block out;
  Block x;
  Tensor weights;  // [E x O, I]: the experts' matrices, one below the other
  Tensor starts;   // as in Routing
  bool backward = false;
  float factor = 1;  // only without `accumulate`
  bool accumulate = false;
};

// For each expert, d_weight (+)= d_out^T x over its rows. Without any rows, that is zero.
struct GroupedGradient {
  Tensor d_weights;  // [E x O, I] fp32
  Block d_out;       // [M, O]
  Block x;           // [M, I]
  Tensor starts;
  bool accumulate = false;
};

// out = SwiGLU(x) times the weight of the row's choice. Weighing here, and not after the expert's last product, spares
// the backward pass that product's result.
struct WeightedSwiGlu {
  Tensor out;  // [M, F]
  Tensor x;    // [M, 2 F], gate first
  Routing routing;
};

struct WeightedSwiGluBackward {
  Tensor d_x;        // may be the same memory as `x`
  Tensor d_weights;  // [N, K] fp32
  Tensor d_out;
  Tensor x;
  Routing routing;
};

// out = the sum of each token's rows, in the order of its choices, + residual
struct SumChoices {
  Tensor out;            // [N, C]
  Tensor x;              // [M, C]
  Tensor rows;           // as in Routing
  Tensor residual = {};  // [N, C], optional; may be the same memory as `out`
};

class Experts {
 public:
  virtual ~Experts() = default;

  virtual void route(const Route& op) = 0;
  virtual void route_backward(const RouteBackward& op) = 0;
  virtual void grouped_product(const GroupedProduct& op) = 0;
  virtual void grouped_gradient(const GroupedGradient& op) = 0;
  virtual void weighted_swiglu(const WeightedSwiGlu& op) = 0;
  virtual void weighted_swiglu_backward(const WeightedSwiGluBackward& op) = 0;
  virtual void sum_choices(const SumChoices& op) = 0;
};

}  // namespace trainer
