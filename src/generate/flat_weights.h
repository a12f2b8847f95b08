// A model's weights for generating alone, without the fp32 copy that training keeps.
#pragma once

#include "kernels/memory.h"
#include "model/parameters.h"

namespace trainer {

class FlatWeights {
 public:
  // The table must be that of one rank, and outlive this.
  FlatWeights(const ParameterTable& table, DType dtype, Backend& backend, Memory& memory);

  // Refuses values that are not finite, which would otherwise only show as nonsense.
  void load(const PieceSource& source);
  const Tensor& flat() const { return flat_; }

 private:
  void upload(int64_t offset, std::span<const float> values);

  const ParameterTable& table_;
  Backend& backend_;
  Tensor flat_;
  Tensor unrounded_;  // a chunk on its way to bf16
};

}  // namespace trainer
