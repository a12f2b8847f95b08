// One model on one rank: its tables, stores and layers, and the memory for its passes.
#pragma once

#include <memory>

#include "model/model_spec.h"
#include "model/stores/frozen_weights.h"
#include "model/stores/resident_gradients.h"
#include "model/stores/sharded_gradients.h"
#include "model/stores/state.h"
#include "model/transformer.h"

namespace trainer {

class ModelInstance {
 public:
  struct Training {
    bool dropout = false;
    bool adapter_dropout = false;
    Recompute recompute = Recompute::kNone;
    bool views_states = false;     // whether `view_of` is used
    bool keeps_reference = false;  // a copy of the weights that the run started from
    int64_t most_terms = 0;        // see MiniBatch
    int64_t group = 1;             // the most micro-batches in a term
  };

  struct Options {
    Mesh mesh = {};
    DType dtype = DType::kF32;
    std::optional<DType> operands = {};  // see Workload
    bool splits_tokens = false;
    bool exact = false;
    Sharding sharding = Sharding::kNone;
    int64_t rows = 0;  // or examples, in a micro-batch. At 0 it has no passes of its own, and serves only a Generator.
    int64_t seq_len = 0;
    std::optional<Training> training = {};  // without it, all parameters are frozen
  };

  // The spec must outlive it.
  ModelInstance(const ModelSpec& spec, const Options& options, Backend& backend, Memory& memory);
  ModelInstance(const ModelInstance&) = delete;
  ModelInstance& operator=(const ModelInstance&) = delete;

  // Gives it these weights, and its reference too. Collective.
  void load(const ParameterSource& source);

  Model& passes() { return *passes_; }
  Transformer& transformer() { return dynamic_cast<Transformer&>(*passes_); }
  const TransformerLayers& transformer_layers() const { return *transformer_layers_; }
  WeightView weights() { return view_with(trained_ ? &trained_->store() : nullptr); }
  // Between steps, this comes before any pass on those. See GatheredWeights. Collective.
  void finish_gather();

  // The rest is only for a model that is trained.
  const Shards& shards() const { return *shards_; }
  Weights& trained() { return *trained_; }
  GradientSum& gradients() { return gradients_ ? static_cast<GradientSum&>(*gradients_) : *sharded_gradients_; }
  // Null unless it keeps one.
  Weights* reference() { return reference_ ? &*reference_ : nullptr; }
  // Without one, the frozen weights alone: the model that a new adapter starts as.
  WeightView reference_weights() { return view_with(reference_ ? &reference_->store() : nullptr); }
  // All replicas' values of a state, as a flat vector. If they have to be gathered or rounded, they go where the
  // gradients lie between updates, and last until the next call or update. So it is not for sharded gradients.
  // Collective.
  Tensor gathered(const State& state, DType dtype);
  // The model with a state, such as the average, in place of its trained weights. It lasts as long as that vector, or
  // with sharded gradients is gathered by the unit. Collective.
  WeightView view_of(const State& state);

 private:
  WeightView view_with(WeightStore* trained) { return {&parameters_, trained, frozen_ ? &frozen_->store() : nullptr}; }

  DType dtype_;
  ModelParameters parameters_;
  std::optional<TransformerLayers> transformer_layers_;
  std::unique_ptr<Model> passes_;
  std::optional<FrozenWeights> frozen_;
  std::optional<Shards> shards_;
  std::optional<GatherBuffer> gather_buffer_;  // for all stores of the trained table
  std::optional<Weights> trained_;
  std::optional<Weights> reference_;
  std::optional<ResidentGradients> gradients_;  // or else the next
  std::optional<ShardedGradients> sharded_gradients_;
  std::unique_ptr<WeightStore> viewed_;
};

}  // namespace trainer
