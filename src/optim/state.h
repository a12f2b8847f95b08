#pragma once

#include <functional>

#include "kernels/memory.h"
#include "optim/shards.h"

namespace trainer {

// One fp32 value for each parameter that this replica owns: a master weight, a moment or an average.
class State {
 public:
  // With `whole` it has room for the other replicas' values too, each in its place.
  State(const Shards& shards, Backend& backend, Memory& memory, Use use, bool whole = false);

  Tensor operator[](const Slice& slice) const {
    return values_.elements(whole_ ? slice.first : slice.packed_first, slice.size);
  }
  const ParameterTable& table() const { return shards_.table(); }
  const Tensor& values() const { return values_; }

  void clear() { backend_.zero(values_); }
  void load(const PieceSource& source);
  void copy_from(const State& other);
  // Each value goes this share of the way to the other's.
  void move_towards(const State& other, double share);

  // Adds this replica's share of a hash of all values. The sum of the shares is the same for any number of replicas.
  void add_to_hash(const Tensor& hash) const;

  // Writes all replicas' values into a flat vector, fp32 or bf16. Collective.
  void gather_into(const Tensor& flat) const;
  // The same as a view: of its own memory if that will do, else of what `spare` returns. Collective.
  Tensor gathered(DType dtype, const std::function<Tensor()>& spare) const;

 private:
  const Shards& shards_;
  Backend& backend_;
  bool whole_;
  Tensor values_;
};

// The weights that the model runs on, whole on each replica, and the fp32 master weights that are updated.
// In fp32 they are the same memory.
class Weights {
 public:
  Weights(const Shards& shards, DType dtype, Backend& backend, Memory& memory);

  const Tensor& flat() const { return flat_; }
  const State& master() const { return master_; }
  // Where an update must also write a slice, rounded. Absent in fp32.
  Tensor rounded(const Slice& slice) const { return dtype_ == DType::kF32 ? Tensor{} : slice.in(flat_); }

  // Both are collective.
  void load(const PieceSource& source);
  void assign(const State& values);

 private:
  DType dtype_;
  State master_;
  Tensor flat_;
};

// A state beyond the weights, their moments and their average, which checkpoints hold too.
struct KeptState {
  template <class Holder>
  KeptState(std::string owner, std::string name, const State& state, Holder& holder)
      : owner(std::move(owner)),
        name(std::move(name)),
        state(&state),
        load([&](const PieceSource& source) { holder.load(source); }) {}

  std::string owner;  // whose entries in the notebook go with it
  std::string name;
  const State* state;
  std::function<void(const PieceSource&)> load;
};

}  // namespace trainer
