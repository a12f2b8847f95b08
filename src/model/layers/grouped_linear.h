// A linear layer of which each expert has its own, and what an adapter adds. Its rows are sorted by expert.
//
// The experts' matrices lie one below the other, so one grouped product serves all. An adapter is as in adapter.h, with
// an A and a B for each module of each expert, and without dropout.
#pragma once

#include "model/layers/linear.h"

namespace trainer {

class GroupedLinear {
 public:
  // `spec` is that of one expert, without a bias. Expert N's modules are named "PREFIX.N.MODULE".
  GroupedLinear(const LinearSpec& spec, const std::string& prefix, int64_t experts, const Scope& scope);

  // The room for a row's `low`. It is alike in all blocks, which may share it.
  int64_t low_width() const { return low_width_; }
  bool reads_input(const ModelParameters& parameters) const { return !ups_.empty() || parameters.is_trained(weight_); }

  // `low` is a vector with that room for each row. Without `out`, only that is made.
  void forward(Backend& backend, const UnitWeights& weights, const Tensor& starts, const Tensor& out, const Tensor& x,
               const Tensor& low) const;

  struct Flow {
    Tensor d_x;  // may be the same memory as `x`
    Tensor d_out;
    Tensor x;
    Tensor low;    // as the forward pass left it
    Tensor d_low;  // as much memory again
  };
  void backward(Backend& backend, const UnitWeights& weights, const UnitGradients& gradients, const Tensor& starts,
                const Flow& flow) const;

 private:
  void declare_adapter(const LinearSpec& spec, const LinearSpec& of_all, const Scope& scope);
  Block all_of(const Tensor& low, int64_t rows) const { return Block(low.matrix(rows, rank_ * std::ssize(ups_))); }
  // The columns of the adapter's `low`, and of the output, that belong to one of its modules.
  Block part_of(const Block& whole, size_t module) const;

  ParameterId weight_;
  ParameterId down_;
  std::vector<ParameterId> ups_;  // for each module, or none
  int64_t rank_ = 0;              // with its padding
  int64_t low_width_ = 0;
  float scale_ = 0;
};

}  // namespace trainer
