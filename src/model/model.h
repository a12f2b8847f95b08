// What the loop and the optimizers need of any model.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "kernels/operations.h"
#include "model/parameters.h"

namespace trainer {

// Views of one micro-batch on the device: of tokens, or else of examples.
struct MicroBatch {
  Tensor ids;  // this and the next two are int32
  Tensor targets;
  Tensor places;  // of each token or example in the whole step; with room for Replica::all_rows
  Rows rows;
  TokenGroups groups;
  int64_t first_token = 0;  // in this replica's share of the step

  Tensor features;  // padded to MlpShape::kWidthMultiple
  Tensor answers;

  int64_t tokens() const { return ids.rows; }
};

// The samples of one update. Its counts are over all replicas.
struct MiniBatch {
  int64_t tokens = 0;  // an example is one token, and one target
  int64_t targets = 0;
  int64_t micro_batches = 0;
  std::vector<MicroBatch> mine;
};

// What a pass is run with. Weights and gradients are flat vectors in the table's order.
struct Pass {
  Tensor weights;
  Tensor loss;   // the exact sum that each target's loss is added to
  Tensor score;  // optional: another, for an MLP's accuracy or squared error
  float smoothing = 0;
  float z_loss = 0;
  float dropout = 0;
  uint64_t dropout_key = 0;
  std::optional<uint64_t> draw_key;  // with it, the targets are drawn from the model's own predictions

  // Takes the place of the cross-entropy. It gets a LogitTally, of the logits times `logit_scale`, for each of some
  // tokens, numbered as MicroBatch::first_token is. It returns SplitCrossEntropy::token_weights.
  std::function<Tensor(const Tensor& tallies, int64_t first_token)> judge;
  float logit_scale = 1;
};

struct GradientSink {
  Tensor gradients;
  float scale = 0;  // of the loss
  bool accumulate = false;
  int64_t frozen_layers = 0;                 // the pass ends above them, and leaves their gradients alone
  std::function<void(int bucket)> finished;  // called for each bucket in order, once its work is queued
  // If set, it is shown each dense layer's inputs and its outputs' gradient, and `gradients` is only scratch.
  std::function<void(const Slot& weight, const Tensor& x, const Tensor& d_out)> observe;
};

class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  // Uploads what never changes. Call it once, before the first pass.
  virtual void prepare() {}

  // Adds up the loss, and keeps nothing.
  virtual void evaluate(const Pass& pass, const MicroBatch& batch) = 0;
  // Keeps what `backward` needs.
  virtual void forward(const Pass& pass, const MicroBatch& batch) = 0;
  // Adds up the loss and takes its gradient.
  virtual void backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) = 0;
};

}  // namespace trainer
