// A transformer of any family: its layers, and the passes through them for training, evaluating and generating.
#pragma once

#include "model/layers/block.h"
#include "model/layers/head.h"

namespace trainer {

// They hold no memory, so several passes can share them. The spec and the parameters must outlive them.
struct TransformerLayers {
  TransformerLayers(const TransformerSpec& spec, ModelParameters& parameters);

  const TransformerSpec& spec;
  const ModelParameters& parameters;
  Embedding embedding;
  Head head;
  std::vector<TransformerBlock> blocks;
  Junction final_norm;
};

// Only this class asks the stores for a unit. A layer is handed its weights, gradients and activations.
class Transformer final : public Model {
 public:
  Transformer(const TransformerLayers& layers, const Capacity& capacity, const TensorParallel::Options& parallel,
              Backend& backend, Memory& memory);

  // For the back end's scratch memory, which the owner reserves.
  Workload workload() const;

  void prepare() override;
  void evaluate(const Pass& pass, const MicroBatch& batch) override;
  // Up to the last norm. The head belongs to the backward pass, because its logits exist only a chunk at a time.
  void forward(const Pass& pass, const MicroBatch& batch) override;
  void backward(const Pass& pass, const MicroBatch& batch, const Backward& backward) override;
  // With null it also stands for `decode`.
  void sit_out(const WeightView& weights, const Backward* backward) override;

  // `evaluate` in two halves, for a caller that asks for each chunk of logits by itself. The first returns what the
  // head reads for the picked tokens, which lasts until the next pass.
  Tensor final_states(const WeightView& weights, const MicroBatch& batch);
  Tensor logits(const UnitWeights& of_head, const Tensor& states);

  // Reads tokens into the key-value cache, and returns the logits that follow those listed in `picked`, or else all.
  Tensor decode(const WeightView& weights, const Tensor& ids, const Rows& rows, const CachePlaces& places,
                const Tensor& picked);

 private:
  PassContext context_of(const Pass& pass, const MicroBatch& batch, bool as_training) const;
  void take_adapters_memory(const ActivationMemory& room);
  // The unit that a forward pass needs after this block's.
  UnitId unit_after(size_t layer) const;
  // Returns the last norm's result. Without `keep`, all blocks use the first one's memory.
  Tensor run_blocks(const PassContext& pass, const WeightView& weights, bool keep) const;
  // Copies the listed rows into `room`, with zeros for an index of -1. Without a list it returns `from` itself.
  Tensor pick(const Tensor& indices, const Tensor& from, const Tensor& room) const;

  const TransformerLayers& layers_;
  Capacity capacity_;
  Backend& backend_;
  TensorParallel parallel_;
  int64_t lowest_learning_ = 0;  // the backward pass ends in this layer, or above it
  std::vector<Tensor> angles_;   // for each of the ropes
  std::vector<TransformerBlock::Activations> blocks_;
  Junction::Activations last_;
  Head::Activations head_;
  Workspace work_;
  AdapterWork adapters_;
  std::unique_ptr<Fp8Operands> fp8_;  // null in other precisions
};

}  // namespace trainer
