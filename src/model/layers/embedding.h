// The tables of tokens and of learned positions. Under tensor parallelism each rank has a part of the vocabulary, and
// so makes a partial sum.
#pragma once

#include "model/adapter_config.h"
#include "model/layers/context.h"
#include "model/layers/linear.h"
#include "model/stores/gradient_store.h"
#include "model/transformer_spec.h"

namespace trainer {

class Embedding {
 public:
  // Matrix products are much faster on whole tiles. The extra rows are zero and are never saved.
  static constexpr int64_t kVocabMultiple = 64;

  Embedding(const TransformerSpec& spec, const Scope& scope)
      : unit_(scope.unit),
        rows_(round_up(ceil_div(spec.vocab, scope.parameters.tensor_parallel().count), kVocabMultiple)),
        is_tied_(spec.tied && (scope.parameters.adapter() == nullptr || !scope.parameters.adapter()->unties)),
        padding_id_(spec.padding_id.value_or(-1)) {
    const auto table_of = [&](const std::string& module, int64_t rows, Split split) {
      return Parameter{.name = module + ".weight",
                       .form = Parameter::Form::kMatrix,
                       .rows = rows,
                       .cols = spec.width,
                       .split = split,
                       .deviation = kInitialDeviation};
    };
    Parameter tokens = table_of(spec.names.embedding, spec.vocab, Split::kRows);
    tokens.new_rows = spec.new_tokens;
    if (is_tied_) tokens.tied_name = spec.names.head + ".weight";
    table_ = scope.declare(Sharing::kSplit, {tokens}, kVocabMultiple);
    if (spec.learns_positions())
      positions_ = scope.declare(Sharing::kCopied, {table_of(spec.names.positions, spec.context, Split::kNone)});
  }

  UnitId unit() const { return unit_; }
  bool is_tied() const { return is_tied_; }
  ParameterId table() const { return table_; }
  // This rank's, with the padding.
  int64_t rows() const { return rows_; }

  void forward(const PassContext& pass, const UnitWeights& weights, const Tensor& out) const {
    pass.backend.embed({.out = out,
                        .ids = pass.ids,
                        .table = weights[table_],
                        .position_table = pass.parallel.index() == 0 ? weights[positions_] : Tensor{},
                        .rows = pass.rows,
                        .first_id = first_id(pass)});
  }

  void backward(const PassContext& pass, const UnitGradients& gradients, const Tensor& d_out,
                const TokenGroups& groups) const {
    if (!gradients[table_]) return;
    pass.backend.embed_backward({.d_out = d_out,
                                 .ids = pass.ids,
                                 .groups = groups,
                                 .rows = pass.rows,
                                 .d_table = gradients[table_],
                                 .accumulate_table = gradients.accumulate() || is_tied_,
                                 .d_position_table = gradients[positions_],
                                 .accumulate_positions = gradients.accumulate(),
                                 .frozen_id = padding_id_,
                                 .first_id = first_id(pass)});
  }

 private:
  int32_t first_id(const PassContext& pass) const { return static_cast<int32_t>(pass.parallel.index() * rows_); }

  UnitId unit_;
  int64_t rows_;
  bool is_tied_;
  int32_t padding_id_;
  ParameterId table_, positions_;
};

}  // namespace trainer
