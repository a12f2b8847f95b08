// The one table of a model's parameters. Allocation, initialisation, reduction, sharding and checkpoints all read it.
//
// Weights, gradients and each kind of optimizer state are flat vectors with this table's layout.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/tensor.h"

namespace trainer {

// Where a parameter lies. A default-made slot stands for one that the model lacks.
struct Slot {
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 1;

  int64_t size() const { return rows * cols; }
  Tensor in(const Tensor& flat) const { return rows == 0 ? Tensor{} : flat.matrix(rows, cols, offset); }
};

// One tensor as Hugging Face names it. A parameter may stack several, such as query, key and value.
struct Piece {
  enum class Form : uint8_t { kVector, kMatrix, kTransposed };  // GPT-2's files hold [inputs, outputs]

  std::string name;
  Form form = Form::kVector;
  Slot slot;
  float mean = 0;  // a new model draws it from this normal distribution
  float deviation = 0;

  std::vector<int64_t> saved_shape() const;
};

// A run of parameters whose gradients are finished at the same time, and so are reduced together.
struct Bucket {
  int64_t first = 0;
  int64_t size = 0;
  bool decays = false;
};

class ParameterTable {
 public:
  // Each bucket's size is a multiple of `granule`.
  explicit ParameterTable(int64_t granule) : granule_(granule) {}

  // Adds a parameter that stacks `pieces`, whose slots give only their shapes, and is padded to `padded_rows`.
  Slot add(std::vector<Piece> pieces, int64_t padded_rows = 0);
  // Makes a bucket of all that was added since the last one, and returns its number.
  int close_bucket(bool decays);

  const std::vector<Piece>& pieces() const { return pieces_; }
  // In the order in which a backward pass finishes them.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  // The stretches between parameters, which no operation writes.
  const std::vector<Slot>& gaps() const { return gaps_; }
  int64_t size() const { return size_; }

 private:
  void pad_to(int64_t multiple);

  int64_t granule_;
  int64_t size_ = 0;
  std::vector<Piece> pieces_;
  std::vector<Bucket> buckets_;
  std::vector<Slot> gaps_;
};

// A new model's values for elements `first` onwards of a piece. They follow from the seed, its name and their place.
void draw_initial_values(uint64_t seed, const Piece& piece, int64_t first, std::span<float> values);

}  // namespace trainer
