#include "model/mlp.h"

#include <algorithm>

#include "kernels/algebra.h"

namespace trainer {

Mlp::Mlp(const MlpShape& shape, Likelihood likelihood, const ParameterTable& table, int64_t most_examples,
         Backend& backend, Memory& memory)
    : likelihood_(likelihood), table_(table), backend_(backend) {
  const auto take = [&](int64_t width) { return memory.take(Use::kActivations, DType::kF32, most_examples, width); };
  int64_t widest = 0;
  for (const DenseLayer& slots : table.dense_layers()) {
    Layer& layer = layers_.emplace_back(Layer{slots, shape.activation_of(slots.layer), take(slots.weight.rows)});
    layer.activated = layer.activation ? take(slots.weight.rows) : layer.linear;
    widest = std::max(widest, slots.weight.rows);
  }
  for (Tensor& spare : spare_) spare = take(widest);
  for (Tensor& slopes : output_slopes_) slopes = take(layers_.back().slots.weight.rows);
  // Heads only have to be valid: there is no attention.
  memory.reserve_scratch({.tokens = most_examples, .width = widest, .ffn_width = widest, .heads = {1, 1, 32}});
}

Tensor Mlp::input_of(size_t layer, const MicroBatch& batch) const {
  return layer == 0 ? batch.features : layers_[layer - 1].activated.head(batch.features.rows);
}

void Mlp::forward(const Pass& pass, const MicroBatch& batch) {
  for (size_t i = 0; i < layers_.size(); ++i) {
    const auto& [slots, activation, linear, activated] = layers_[i];
    const Tensor out = input_of(i + 1, batch);
    backend_.linear({.out = linear.head(out.rows),
                     .x = input_of(i, batch),
                     .weight = slots.weight.in(pass.weights),
                     .bias = slots.bias.in(pass.weights)});
    if (activation) backend_.activate({.kind = *activation, .out = out, .x = linear.head(out.rows)});
    // The others keep a zero. Padding that held 1/2 would be trained as a second bias.
    if (activation == Activation::kSigmoid && out.cols > slots.outputs) {
      backend_.algebra().copy_block({.to = Block(out).columns(slots.outputs, out.cols - slots.outputs), .factor = 0});
    }
  }
}

void Mlp::take_loss(const Pass& pass, const MicroBatch& batch, float gradient_scale) {
  backend_.objectives().example_loss({.kind = likelihood_,
                                      .loss = pass.loss,
                                      .score = pass.score,
                                      .outputs = input_of(layers_.size(), batch),
                                      .answers = batch.answers,
                                      .smoothing = pass.smoothing,
                                      .z_loss = pass.z_loss,
                                      .gradient_scale = gradient_scale,
                                      .places = pass.draw_key ? batch.places : Tensor{},
                                      .key = pass.draw_key.value_or(0)});
}

void Mlp::evaluate(const Pass& pass, const MicroBatch& batch) {
  forward(pass, batch);
  take_loss(pass, batch, 0);
}

void Mlp::backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) {
  take_loss(pass, batch, sink.scale);
  Tensor d_out = input_of(layers_.size(), batch);
  for (int64_t i = std::ssize(layers_) - 1; i >= sink.frozen_layers; --i) {
    const auto& [slots, activation, linear, activated] = layers_[i];
    if (activation) {
      const Tensor d_linear = linear.head(d_out.rows);
      backend_.activate_backward({.kind = *activation, .d_x = d_linear, .d_out = d_out, .x = d_linear});
      d_out = d_linear;
    }
    const Tensor x = input_of(i, batch);
    const Tensor d_x = i > sink.frozen_layers ? spare_[i % 2].matrix(x.rows, x.cols) : Tensor{};
    const Tensor gradients = sink.observe ? Tensor{} : sink.gradients;
    if (sink.observe) sink.observe(slots.weight, x, d_out);
    backend_.linear_backward({.d_x = d_x,
                              .d_out = d_out,
                              .x = x,
                              .weight = slots.weight.in(pass.weights),
                              .d_weight = slots.weight.in(gradients),
                              .d_bias = slots.bias.in(gradients),
                              .accumulate = sink.accumulate});
    d_out = d_x;
  }
  for (int bucket = 0; bucket < std::ssize(table_.buckets()); ++bucket) sink.finished(bucket);
}

void Mlp::push_forward(const Pass& pass, const MicroBatch& batch, const Tensor& direction, const Tensor& out) {
  Tensor below;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const auto& [slots, activation, linear, activated] = layers_[i];
    const Tensor slope = i + 1 < layers_.size() ? spare_[i % 2].matrix(out.rows, linear.cols) : out;
    backend_.linear({.out = slope,
                     .x = input_of(i, batch),
                     .weight = slots.weight.in(direction),
                     .bias = slots.bias.in(direction)});
    if (below) {
      backend_.algebra().multiply({.out = slope,
                                   .left = below,
                                   .right = slots.weight.in(pass.weights),
                                   .transpose_right = true,
                                   .accumulate = true});
    }
    // An activation's Jacobian is diagonal, so going forward through it is the same as going backward.
    if (activation) {
      backend_.activate_backward({.kind = *activation, .d_x = slope, .d_out = slope, .x = linear.head(out.rows)});
    }
    below = slope;
  }
}

void Mlp::add_curvatures(const Pass& pass, const MicroBatch& batch, const Tensor& u, const Tensor& v,
                         const std::array<Tensor, 3>& sums) {
  forward(pass, batch);
  const Tensor outputs = input_of(layers_.size(), batch);
  const Tensor along_u = output_slopes_[0].head(outputs.rows);
  const Tensor along_v = output_slopes_[1].head(outputs.rows);
  push_forward(pass, batch, u, along_u);
  push_forward(pass, batch, v, along_v);

  const Tensor curved = spare_[0].matrix(outputs.rows, outputs.cols);
  backend_.objectives().hessian_product({likelihood_, curved, outputs, along_u, batch.answers.cols});
  backend_.algebra().add_products(sums[0], along_u, curved);
  backend_.algebra().add_products(sums[1], along_v, curved);
  backend_.objectives().hessian_product({likelihood_, curved, outputs, along_v, batch.answers.cols});
  backend_.algebra().add_products(sums[2], along_v, curved);
}

}  // namespace trainer
