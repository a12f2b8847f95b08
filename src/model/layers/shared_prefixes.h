// A forward pass over rows that begin alike, in which each token that they share is there only once.
//
// Only attention looks beyond a token. So it alone gets the rows written out in full, and is the same operation as in
// any other pass, with whatever window or split the model has.
#pragma once

#include <vector>

#include "model/layers/context.h"

namespace trainer {

struct SharedPrefixes {
  // As many whole rows as attention has room for. The tokens that first occur in them are consecutive in the pass.
  struct Part {
    Rows rows;
    Tensor tokens;  // int32: for each place in the rows, the pass's token
    Tensor places;  // int32: for each of those new tokens, a place in the rows
  };

  std::vector<Part> parts;
  Tensor qkv, attended, log_sum_exp;  // with room for any part's rows
};

inline void attend(const PassContext& pass, const Attention& op) {
  if (pass.shared == nullptr) return pass.backend.attention(op);
  int64_t done = 0;
  for (const SharedPrefixes::Part& part : pass.shared->parts) {
    Attention in_full = op;
    in_full.rows = part.rows;
    in_full.qkv = pass.shared->qkv.head(part.tokens.rows);
    in_full.out = pass.shared->attended.head(part.tokens.rows);
    in_full.log_sum_exp = pass.shared->log_sum_exp.head(part.tokens.rows);
    // Picking rows of a matrix is what an embedding does.
    pass.backend.embed({.out = in_full.qkv, .ids = part.tokens, .table = op.qkv});
    pass.backend.attention(in_full);
    pass.backend.embed({.out = op.out.slice(done, part.places.rows), .ids = part.places, .table = in_full.out});
    done += part.places.rows;
  }
}

}  // namespace trainer
