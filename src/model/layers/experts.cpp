#include "model/layers/experts.h"

#include "model/expert_balance.h"
#include "model/layers/feed_forward.h"

namespace trainer {
namespace {

// A GPU's products need it. The router's further rows are zero, get no gradient, and are never saved.
constexpr int64_t kLogitMultiple = 8;

int64_t width_multiple(const Scope& scope) {
  return FeedForward::width_multiple(scope.parameters.tensor_parallel().count);
}

}  // namespace

ExpertsLayer::ExpertsLayer(const TransformerSpec& spec, const Scope& scope)
    : spec_(&*spec.experts),
      layer_(scope.layer),
      stream_width_(spec.width),
      width_(round_up(ceil_div(spec_->width, scope.parameters.tensor_parallel().count), width_multiple(scope))),
      logits_(round_up(spec_->count, kLogitMultiple)),
      router_({.modules = {{spec_->router, spec_->count}},
               .inputs = spec.width,
               .weight_role = Parameter::Role::kRouter,
               .least_outputs = logits_,
               .sharing = Sharing::kPartial},
              scope),
      in_({.modules = {{spec_->gate, spec_->width}, {spec_->up, spec_->width}},
           .inputs = spec.width,
           .split = Split::kRows,
           .multiple = width_multiple(scope)},
          spec_->prefix, spec_->count, scope),
      out_({.modules = {{spec_->down, spec.width}},
            .inputs = spec_->width,
            .split = Split::kColumns,
            .deviation = residual_deviation(spec.layers()),
            .multiple = width_multiple(scope)},
           spec_->prefix, spec_->count, scope) {}

int64_t ExpertsLayer::multiply_adds_per_token(const TransformerSpec& spec) {
  return spec.width * (spec.experts->count + 3 * spec.experts->active * spec.experts->width);
}

bool ExpertsLayer::reads_inputs(const ModelParameters& parameters) const {
  return router_.reads_input(parameters) || in_.reads_input(parameters) || out_.reads_input(parameters);
}

ExpertsLayer::Activations ExpertsLayer::take(const ActivationMemory& memory) const {
  const int64_t rows = memory.capacity.tokens * spec_->active;
  const int64_t of_backward = memory.capacity.backward ? rows : 0;
  Activations first;
  first.work = {.rows = memory.take(rows, stream_width_),
                .d_weights = memory.memory.take(Use::kActivations, DType::kF32, of_backward),
                .d_low = memory.take(of_backward, in_.low_width())};
  return take_beside(memory, first, /*shares_activated=*/false);
}

ExpertsLayer::Activations ExpertsLayer::take_beside(const ActivationMemory& memory, const Activations& first,
                                                    bool shares_activated) const {
  const int64_t tokens = memory.capacity.tokens, rows = tokens * spec_->active;
  const auto take_as = [&](DType dtype, int64_t count, int64_t width) {
    return memory.memory.take(Use::kActivations, dtype, count, width);
  };
  return {.logits = take_as(DType::kF32, tokens, logits_),
          .routing = {.chosen = take_as(DType::kI32, tokens, spec_->active),
                      .weights = take_as(DType::kF32, tokens, spec_->active),
                      .rows = take_as(DType::kI32, tokens, spec_->active),
                      .tokens = take_as(DType::kI32, rows, 1),
                      .starts = take_as(DType::kI32, spec_->count + 1, 1)},
          .hidden = memory.take(rows, 2 * width_),
          .activated = shares_activated ? first.activated : memory.take(rows, width_),
          .low_router = router_.take_low(memory),
          .low_in = memory.take(rows, in_.low_width()),
          .low_out = memory.take(rows, out_.low_width()),
          .work = first.work};
}

Route ExpertsLayer::route(const PassContext& pass, const Activations& a) const {
  const Routing& all = a.routing;
  return {.routing = {pass.used(all.chosen), pass.used(all.weights), pass.used(all.rows), used(pass, all.tokens),
                      all.starts},
          .logits = pass.used(a.logits),
          .normalises = spec_->normalises,
          .counts = pass.counts_choices ? pass.balance->counts(layer_) : Tensor{}};
}

// Picking rows of a matrix is what an embedding does.
Tensor ExpertsLayer::spread(const PassContext& pass, const Activations& a, const Tensor& per_token) const {
  const Tensor rows = used(pass, a.work.rows);
  pass.backend.embed({.out = rows, .ids = used(pass, a.routing.tokens), .table = per_token});
  return rows;
}

void ExpertsLayer::forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& x,
                           const BranchEnd& end) const {
  const Route routed = route(pass, a);
  // The logits are fp32 in any precision, since in bf16 experts would often tie.
  router_.forward(pass, weights, routed.logits, x, a.low_router);
  pass.backend.experts().route(routed);
  in_.forward(pass.backend, weights, a.routing.starts, used(pass, a.hidden), spread(pass, a, x), a.low_in);
  activate(pass, a);
  const Tensor results = end.out ? used(pass, a.work.rows) : Tensor{};
  out_.forward(pass.backend, weights, a.routing.starts, results, used(pass, a.activated), a.low_out);
  if (end.out) pass.backend.experts().sum_choices({end.out, results, routed.routing.rows, end.residual});
}

void ExpertsLayer::activate(const PassContext& pass, const Activations& a) const {
  pass.backend.experts().weighted_swiglu({used(pass, a.activated), used(pass, a.hidden), route(pass, a).routing});
}

void ExpertsLayer::backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                            const Activations& a, const LinearLayer::Flow& flow, const Tensor& scratch) const {
  Experts& experts = pass.backend.experts();
  const Route routed = route(pass, a);
  const Tensor hidden = used(pass, a.hidden);  // which its gradient overwrites
  const Tensor d_activated = scratch.matrix(hidden.rows, width_);
  const Tensor d_weights = a.work.d_weights.matrix(pass.tokens(), spec_->active);
  const Tensor d_logits = scratch.matrix(pass.tokens(), logits_, d_logits_offset(pass.tokens()));

  out_.backward(pass.backend, weights, gradients, a.routing.starts,
                {d_activated, spread(pass, a, flow.d_out), used(pass, a.activated), a.low_out, a.work.d_low});
  experts.weighted_swiglu_backward({hidden, d_weights, d_activated, hidden, routed.routing});
  const Tensor rows = in_.reads_input(gradients.parameters()) ? spread(pass, a, flow.x) : used(pass, a.work.rows);
  in_.backward(pass.backend, weights, gradients, a.routing.starts, {rows, hidden, rows, a.low_in, a.work.d_low});

  // The ranks' gradients are partial sums, so only one of them may add that of the balancing loss.
  const bool balances = pass.balance != nullptr && pass.parallel.index() == 0;
  experts.route_backward({.forward = routed,
                          .d_logits = d_logits,
                          .d_weights = d_weights,
                          .previous = balances ? pass.balance->previous(layer_) : Tensor{},
                          .balance = balances ? pass.balance->weight_of_token() : 0});
  router_.backward(pass, weights, gradients, {.d_x = flow.d_x, .d_out = d_logits, .x = flow.x, .low = a.low_router});
  experts.sum_choices({.out = flow.d_x, .x = rows, .rows = routed.routing.rows, .residual = flow.d_x});
}

}  // namespace trainer
