// The weights of the frozen table, in the type that passes compute with and in no other.
#pragma once

#include <algorithm>

#include "kernels/memory.h"
#include "model/stores/state.h"
#include "model/stores/weight_store.h"

namespace trainer {

class FrozenWeights {
 public:
  FrozenWeights(const ParameterTable& table, const Mesh& mesh, DType dtype, Backend& backend, Memory& memory)
      : shards_(table, mesh, /*split=*/true),
        backend_(backend),
        store_(table, memory.take(Use::kWeights, dtype, table.size())),
        unrounded_(memory.take(Use::kWeights, DType::kF32,
                               dtype == DType::kF32 ? 0 : std::min(kChunk, shards_.owned_size()))) {}

  // The replicas share the reading. Collective.
  void load(const ParameterSource& source) {
    const Tensor& flat = store_.flat();
    backend_.zero(flat);  // for the padding
    read_owned(source, shards_, kChunk, [&](const Slice& /*slice*/, int64_t first, const Tensor& on_host) {
      const Tensor place = flat.elements(first, on_host.rows);
      backend_.copy(unrounded_ ? unrounded_.head(place.rows) : place, on_host);
      if (unrounded_) backend_.convert(place, unrounded_.head(place.rows));
      backend_.synchronize();
    });
    shards_.gather(flat);
  }

  WeightStore& store() { return store_; }

 private:
  static constexpr int64_t kChunk = 1 << 24;

  Shards shards_;
  Backend& backend_;
  ResidentWeights store_;
  Tensor unrounded_;  // a chunk on its way to bf16
};

}  // namespace trainer
