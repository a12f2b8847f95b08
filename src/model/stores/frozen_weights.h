// The weights of the frozen table, in the type that passes compute with and in no other.
#pragma once

#include <algorithm>

#include "kernels/memory.h"
#include "model/stores/state.h"
#include "model/stores/weight_store.h"

namespace trainer {

class FrozenWeights {
 public:
  FrozenWeights(const ModelParameters& parameters, DType dtype, Backend& backend, Memory& memory)
      : parameters_(parameters),
        backend_(backend),
        store_(parameters.frozen(), memory.take(Use::kWeights, dtype, parameters.frozen().size())) {
    if (dtype != DType::kF32)
      unrounded_ = memory.take(Use::kWeights, DType::kF32, std::min(kChunk, parameters.frozen().size()));
  }

  void load(const ParameterSource& source) {
    const Tensor& flat = store_.flat();
    backend_.zero(flat);  // for the padding
    read_slices(source, parameters_.frozen(), parameters_.tensor_parallel().index, {{.size = flat.size()}}, kChunk,
                [&](const Slice& /*all*/, int64_t first, const Tensor& on_host) {
                  const Tensor place = flat.elements(first, on_host.rows);
                  backend_.copy(unrounded_ ? unrounded_.head(place.rows) : place, on_host);
                  if (unrounded_) backend_.convert(place, unrounded_.head(place.rows));
                  backend_.synchronize();
                });
  }

  WeightStore& store() { return store_; }

 private:
  static constexpr int64_t kChunk = 1 << 24;

  const ModelParameters& parameters_;
  Backend& backend_;
  ResidentWeights store_;
  Tensor unrounded_;  // a chunk on its way to bf16
};

}  // namespace trainer
