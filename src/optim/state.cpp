#include "optim/state.h"

#include <algorithm>

namespace trainer {

State::State(const Shards& shards, Backend& backend, Memory& memory, Use use, bool whole)
    : shards_(shards),
      backend_(backend),
      whole_(whole || !shards.split()),
      values_(memory.take(use, DType::kF32, whole_ ? shards.table().size() : shards.owned_size())) {}

void State::load(const PieceSource& source) {
  clear();  // padding must be zero, and stays so
  std::vector<float> staging;
  for (const Piece& piece : shards_.table().pieces()) {
    for (int64_t band = 0; band < piece.bands; ++band) {
      const Window window = piece.window(band, shards_.mesh().replica.index);
      for (const Slice& slice : shards_.owned()) {
        const int64_t first = std::max(window.slot.offset, slice.first);
        const int64_t count = std::min(window.slot.offset + window.slot.size(), slice.first + slice.size) - first;
        if (count <= 0) continue;
        staging.resize(count);
        read_window(source, piece, window, first - window.slot.offset, staging);
        backend_.copy((*this)[slice].elements(first - slice.first, count), host_tensor(staging.data(), count));
        backend_.synchronize();
      }
    }
  }
}

void State::copy_from(const State& other) {
  for (const Slice& slice : shards_.owned()) backend_.copy((*this)[slice], other[slice]);
}

void State::move_towards(const State& other, double share) {
  for (const Slice& slice : shards_.owned()) {
    backend_.update({.weights = other[slice], .average = (*this)[slice], .average_rate = static_cast<float>(share)});
  }
}

void State::add_to_hash(const Tensor& hash) const {
  // Places are counted within a bucket, since the padding between buckets follows the number of replicas.
  for (size_t bucket = 0; bucket < shards_.parts().size(); ++bucket) {
    if (!shards_.counts(bucket)) continue;
    const Slice& part = shards_.parts()[bucket];
    const uint64_t place =
        random_bits(shards_.mesh().replica.index, bucket) + (part.first - shards_.table().buckets()[bucket].first);
    backend_.add_hash({.hash = hash, .x = (*this)[part], .first = static_cast<uint32_t>(place)});
  }
}

void State::gather_into(const Tensor& flat) const {
  for (const Slice& slice : shards_.owned()) {
    const Tensor place = slice.in(flat);
    if (flat.dtype != DType::kF32) {
      backend_.convert(place, (*this)[slice]);
    } else if (flat.address != values_.address) {
      backend_.copy(place, (*this)[slice]);
    }
  }
  shards_.gather(flat);
}

Tensor State::gathered(DType dtype, const std::function<Tensor()>& spare) const {
  if (whole_ && dtype == DType::kF32) return values_;
  const Tensor flat{spare().address, dtype, shards_.table().size()};
  gather_into(flat);
  return flat;
}

Weights::Weights(const Shards& shards, DType dtype, Backend& backend, Memory& memory)
    : dtype_(dtype),
      master_(shards, backend, memory, dtype == DType::kF32 ? Use::kWeights : Use::kOptimizer, dtype == DType::kF32),
      flat_(dtype == DType::kF32 ? master_.values() : memory.take(Use::kWeights, dtype, shards.table().size())) {}

void Weights::load(const PieceSource& source) {
  master_.load(source);
  master_.gather_into(flat_);
}

void Weights::assign(const State& values) {
  master_.copy_from(values);
  master_.gather_into(flat_);
}

}  // namespace trainer
