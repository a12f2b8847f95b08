#include "optim/gradients.h"

namespace trainer {

Gradients::Gradients(const Shards& shards, bool exact, int64_t most_micro_batches, Backend& backend, Memory& memory)
    : shards_(shards), backend_(backend), flat_(memory.take(Use::kGradients, DType::kF32, shards.table().size())) {
  if (exact && most_micro_batches * shards.mesh().replica.count > 1)
    fixed_point_ = memory.take(Use::kGradients, DType::kI64, shards.table().size());
  sink_.gradients = flat_;
  sink_.finished = [this](int bucket) { on_finished(shards_.table().buckets()[bucket]); };
}

void Gradients::begin(const MiniBatch& mini, int64_t frozen_layers, const Tensor& squared_norm) {
  sink_.scale = static_cast<float>(1 / static_cast<double>(mini.targets));
  sink_.frozen_layers = frozen_layers;
  squared_norm_ = squared_norm;
  mine_ = std::ssize(mini.mine);
  started_ = 0;
  // A lone gradient is only ever added to zeros, which is exact as it is.
  const int64_t terms = mini.micro_batches * shards_.mesh().replica.count;
  in_fixed_point_ = fixed_point_ && terms > 1;
  largest_term_ = 0x1p62F / kFixedPointScale / static_cast<float>(terms);  // so that no sum can wrap
  if (!gaps_are_zero_) {
    for (const Slot& gap : shards_.table().gaps()) backend_.zero(gap.in(flat_));
  }
  const auto is_frozen = [&](const Piece& piece) { return piece.layer < frozen_layers; };
  for (const Slot& frozen : shards_.table().stretches_where(is_frozen)) backend_.zero(frozen.in(flat_));
  // A reduce-scatter promises nothing about the parts that go to others.
  gaps_are_zero_ = !shards_.split();
}

const GradientSink& Gradients::next_sink() {
  sink_.accumulate = ++started_ > 1 && !in_fixed_point_;
  return sink_;
}

void Gradients::on_finished(const Bucket& bucket) {
  if (in_fixed_point_) {
    backend_.add_fixed_point({.total = fixed_point_.elements(bucket.first, bucket.size),
                              .x = flat_.elements(bucket.first, bucket.size),
                              .limit = largest_term_,
                              .squared_norm = squared_norm_,
                              .accumulate = started_ > 1});
  }
  if (started_ == mine_) reduce(bucket);
}

void Gradients::reduce(const Bucket& bucket) {
  const Tensor terms = summed().elements(bucket.first, bucket.size);
  if (bucket.sharing == Sharing::kPartial) {
    shards_.mesh().replica.communicator->all_reduce(terms);
    shards_.mesh().replica.communicator->join();
  }
  shards_.start_sum(terms);
}

Tensor Gradients::finish() {
  const Mesh& mesh = shards_.mesh();
  if (mine_ == 0) {
    backend_.zero(summed());
    for (const Bucket& bucket : shards_.table().buckets()) reduce(bucket);
  }
  mesh.replicas.communicator->join();
  if (in_fixed_point_) {
    for (const Slice& slice : shards_.owned()) {
      backend_.convert(slice.in(flat_), slice.in(fixed_point_));
    }
  }
  if (mesh.world.count == 1) {
    backend_.add_squares(squared_norm_, flat_);
  } else {
    for (size_t bucket = 0; bucket < shards_.parts().size(); ++bucket) {
      const Slice& part = shards_.parts()[bucket];
      if (shards_.counts(bucket)) backend_.add_squares(squared_norm_, part.in(flat_));
    }
    mesh.world.communicator->all_reduce(squared_norm_);
    mesh.world.communicator->join();
  }
  return flat_;
}

Tensor Gradients::lend() {
  gaps_are_zero_ = false;
  return flat_;
}

}  // namespace trainer
