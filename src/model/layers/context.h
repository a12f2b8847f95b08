// What all of a transformer's layers are handed, beside their weights and their own activations.
#pragma once

#include <span>

#include "model/tensor_parallel.h"

namespace trainer {

class ExpertBalance;
class Fp8Operands;
struct SharedPrefixes;

// What the backward pass makes again, rather than keep it from the forward pass. It changes no number.
enum class Recompute : uint8_t { kNone, kActivations, kBlocks };

constexpr const char* name_of(Recompute what) {
  return what == Recompute::kNone ? "none" : what == Recompute::kBlocks ? "blocks" : "activations";
}

// The passes that there must be memory for.
struct Capacity {
  DType dtype = DType::kF32;
  std::optional<DType> operands = {};  // see Workload
  int64_t tokens = 0;                  // in a pass
  int64_t positions = 0;               // in a row
  bool backward = false;               // without it, all blocks share the memory of one
  bool dropout = false;
  bool adapter_dropout = false;
  Recompute recompute = Recompute::kNone;
  bool weights_are_sharded = false;
  int64_t cached_rows = 0;  // for generating: the sequences whose keys and values are kept

  bool has_fp8() const { return operands && is_fp8(*operands); }
};

// Takes the memory for activations, with a row for each token of the largest pass.
struct ActivationMemory {
  const Capacity& capacity;
  const TensorParallel& parallel;
  Memory& memory;

  Tensor take(int64_t rows, int64_t width) const { return memory.take(Use::kActivations, capacity.dtype, rows, width); }
  Tensor per_token(int64_t width) const { return take(capacity.tokens, width); }
  // For the residual stream: with this rank's rows, and with those of all ranks.
  Tensor own_rows(int64_t width) const { return take(parallel.own_rows(capacity.tokens), width); }
  Tensor all_rows(int64_t width) const { return take(parallel.all_rows(capacity.tokens), width); }
};

// Where a branch's last product goes, and what it adds to its result. See Junction::inlet.
struct BranchEnd {
  Tensor out = {};
  Tensor residual = {};
};

// While generating: where in the key-value cache each token of a pass belongs. See AppendToCache.
struct CachePlaces {
  Tensor slots;
  Tensor copies;
  bool are_prompts = false;  // whole ones, which need nothing from the cache; else each is a sequence's next token
};

// What all adapters of a pass share.
struct AdapterWork {
  bool is_present = false;  // whether the model has an adapter, even if this pass leaves it out
  float dropout = 0;
  Tensor d_low = {};    // vectors: for the gradient of an adapter's activation,
  Tensor dropped = {};  // and with dropout, for a copy of its input
};

// One pass over one micro-batch.
struct PassContext {
  Backend& backend;
  const TensorParallel& parallel;
  Tensor ids;
  Rows rows;
  Dropout dropout = {};  // of the whole pass, with all ranks' places
  const CachePlaces* cache = nullptr;
  Fp8Operands* fp8 = nullptr;  // with it, the blocks' linear layers compute in fp8
  AdapterWork adapters = {};
  std::span<const Tensor> angles = {};  // for each of the model's ropes; see Rope
  int64_t positions = 0;                // the most that a row of any pass has
  const SharedPrefixes* shared = nullptr;
  const ExpertBalance* balance = nullptr;
  bool counts_choices = false;  // of experts, for `balance`. Recomputing must not count them again.

  int64_t tokens() const { return ids.rows; }
  // Activations have room for the largest pass. These give the rows that this one uses.
  Tensor used(const Tensor& per_token) const { return per_token.head(tokens()); }
  Tensor used_own(const Tensor& own_rows) const { return own_rows.head(parallel.own_rows(tokens())); }
  Tensor own_of(const Tensor& all_rows) const { return parallel.own(all_rows, tokens()); }
};

}  // namespace trainer
