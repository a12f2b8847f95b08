// Where a backward pass puts the gradients of the trained parameters, a unit at a time.
#pragma once

#include "model/stores/weight_store.h"

namespace trainer {

class GradientStore {
 public:
  virtual ~GradientStore() = default;

  // The fp32 memory for a unit's gradients, which is the same until `close`. It is absent if the unit does not learn.
  virtual UnitMemory open(UnitId unit) = 0;
  // Says that all work on this unit, and on those before it in the table, is queued. Their reduction may then start.
  // The vectors come last, so closing them ends a pass.
  virtual void close(UnitId unit) = 0;
};

// What one backward pass is asked for.
struct Backward {
  GradientStore& store;
  float scale = 0;            // of the loss
  bool accumulate = false;    // whether it adds to the gradients, or overwrites them
  int64_t frozen_layers = 0;  // the pass ends above them
  // If set, it is shown each dense layer's inputs and its outputs' gradient, in place of making that layer's gradient.
  std::function<void(const Slot& weight, const Tensor& x, const Tensor& d_out)> observe = {};
};

// The gradients of an open unit, and those of the norms and biases.
class UnitGradients {
 public:
  UnitGradients(const ModelParameters& parameters, const Backward& pass, UnitId unit)
      : parameters_(parameters),
        pass_(pass),
        vectors_(pass.store.open(kVectorUnit)),
        matrices_(pass.store.open(unit)) {}

  // Absent for a parameter that does not learn, or that the model lacks.
  Tensor operator[](ParameterId id) const {
    const ModelParameters::Place place = parameters_[id];
    return place.is_frozen ? Tensor{} : (place.unit == kVectorUnit ? vectors_ : matrices_)[place.slot];
  }
  Slot slot_of(ParameterId id) const { return parameters_[id].slot; }
  const ModelParameters& parameters() const { return parameters_; }
  const Backward& backward() const { return pass_; }
  bool accumulate() const { return pass_.accumulate; }

 private:
  const ModelParameters& parameters_;
  const Backward& pass_;
  UnitMemory vectors_, matrices_;
};

}  // namespace trainer
