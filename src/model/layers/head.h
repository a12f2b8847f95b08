// From a transformer's last norm to the logits and back, a chunk of tokens at a time, so that all logits never exist.
// Under tensor parallelism each rank has the logits of its part of the vocabulary.
#pragma once

#include <algorithm>

#include "kernels/experiments.h"
#include "kernels/family_operations.h"
#include "model/layers/embedding.h"
#include "model/layers/linear.h"
#include "model/model.h"

namespace trainer {

class Head {
 public:
  struct Activations {
    Tensor logits = {};    // a vector, with room for a chunk
    int64_t chunk = 0;     // the most tokens in one
    Tensor scaled = {};    // a chunk's inputs times the logits' scale, since they are far fewer than the logits
    Tensor uncapped = {};  // like `logits`, for the backward pass through a cap
  };

  // A tied head has the embedding's table, and its unit.
  Head(const TransformerSpec& spec, const Embedding& embedding, const Scope& scope)
      : unit_(embedding.is_tied() ? embedding.unit() : scope.unit),
        columns_(embedding.rows()),
        width_(spec.width),
        scale_(spec.logit_scale),
        cap_(spec.logit_cap),
        linear_(embedding.is_tied() ? LinearLayer(embedding.table())
                                    : LinearLayer({.modules = {{spec.names.head, spec.vocab, spec.new_tokens}},
                                                   .inputs = spec.width,
                                                   .split = Split::kRows,
                                                   .multiple = Embedding::kVocabMultiple,
                                                   .weight_role = Parameter::Role::kOther},
                                                  scope)) {}

  // The most tokens that a criterion is handed at a time, in a pass of so many.
  // Each chunk reads and writes the head's whole gradient, so it must be long enough to hide that; beyond this, more
  // tokens only cost memory.
  static int64_t tokens_per_chunk(int64_t tokens, const Memory& memory) {
    const int64_t on_gpu = is_on(Experiment::kHeadChunk32k) ? 32768 : is_on(Experiment::kHeadChunk16k) ? 16384 : 8192;
    return std::min<int64_t>(tokens, memory.is_host() ? 512 : on_gpu);
  }

  UnitId unit() const { return unit_; }
  // The logits' memory is at least `least_size` elements, for those who use it while the head does not.
  Activations take(const ActivationMemory& memory, int64_t least_size) const {
    const Capacity& capacity = memory.capacity;
    const int64_t chunk =
        capacity.cached_rows > 0 ? capacity.cached_rows : tokens_per_chunk(capacity.tokens, memory.memory);
    return {memory.memory.take(Use::kLogits, capacity.dtype, std::max(chunk * columns_, least_size)), chunk,
            memory.take(scale_ != 1 ? chunk : 0, width_),
            memory.memory.take(Use::kLogits, capacity.dtype, cap_ > 0 && capacity.backward ? chunk * columns_ : 0)};
  }

  // The logits of at most a chunk of rows.
  Tensor logits(Backend& backend, const UnitWeights& weights, const Activations& a, const Tensor& x) const {
    const Tensor out = a.logits.matrix(x.rows, columns_);
    const Tensor uncapped = a.uncapped ? a.uncapped.matrix(x.rows, columns_) : out;
    if (a.scaled) backend.algebra().combine({.out = a.scaled.head(x.rows), .a = scale_, .x = x});
    linear_.forward(backend, weights, uncapped, a.scaled ? a.scaled.head(x.rows) : x);
    if (cap_ > 0) backend.family_operations().soft_cap({.out = out, .x = uncapped, .cap = cap_});
    return out;
  }

  // Hands each chunk of the logits to the pass's criterion. With `gradients`, the criterion leaves their gradient in
  // their place, from which the head takes its own and `d_x`.
  void run(Backend& backend, const UnitWeights& weights, const Activations& a, const Pass& pass,
           const MicroBatch& batch, const Tensor& x, const UnitGradients* gradients = nullptr,
           const Tensor& d_x = {}) const {
    if (gradients != nullptr && pass.first_look && x.rows > a.chunk)
      run(backend, weights, a, {.weights = pass.weights, .criterion = pass.first_look}, batch, x);
    const int64_t per_chunk = std::min(round_up(ceil_div(x.rows, ceil_div(x.rows, a.chunk)), 8), a.chunk);
    for (int64_t first = 0; first < x.rows; first += per_chunk) {
      const Tensor rows = x.slice(first, std::min(per_chunk, x.rows - first));
      const Tensor values = logits(backend, weights, a, rows);
      pass.criterion({values, batch, first, gradients != nullptr ? gradients->backward().scale * scale_ : 0},
                     pass.loss);
      if (gradients == nullptr) continue;
      if (cap_ > 0) {
        backend.family_operations().soft_cap_backward(
            {.gradient = values, .x = a.uncapped.matrix(rows.rows, columns_), .cap = cap_});
      }
      linear_.backward(backend, weights, *gradients,
                       {.d_x = d_x.slice(first, rows.rows), .d_out = values, .x = rows, .is_continued = first > 0});
    }
  }

 private:
  UnitId unit_;
  int64_t columns_;
  int64_t width_;
  float scale_;
  float cap_;
  LinearLayer linear_;
};

}  // namespace trainer
