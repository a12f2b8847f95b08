// The one table of a model's parameters. Allocation, initialisation, splitting, reduction, sharding and checkpoints
// all read it.
//
// A rank's weights, gradients and each kind of optimizer state are flat vectors with this table's layout, which is the
// same on all ranks.
#pragma once

#include <functional>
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

// How a tensor is cut into one part for each rank of a replica.
enum class Split : uint8_t { kNone, kRows, kColumns };

// Where in a flat vector one rank keeps some rows and columns of a tensor.
struct Window {
  Slot slot;
  int64_t first_row = 0;
  int64_t first_col = 0;
  int64_t cols = 0;  // the rest of each of the slot's rows is padding
};

// One whole tensor as Hugging Face names it. A parameter may stack several, such as query, key and value.
struct Piece {
  enum class Form : uint8_t { kVector, kMatrix, kTransposed };     // GPT-2's files hold [inputs, outputs]
  enum class Role : uint8_t { kOther, kDenseWeight, kDenseBias };  // of a DenseLayer

  std::string name;
  Form form = Form::kVector;
  int64_t rows = 0;
  int64_t cols = 1;
  Split split = Split::kNone;
  int64_t bands = 1;  // equal runs of rows that are each split on their own, as GPT-2's query, key and value are
  float mean = 0;     // a new model draws it from this normal distribution
  float deviation = 0;
  int64_t layer = 0;  // embeddings go with the first; what lies above the last block has a number of its own
  Role role = Role::kOther;
  Slot first_band;  // a rank's part of it, with any padding. The other bands follow.

  int64_t size() const { return rows * cols; }
  std::vector<int64_t> saved_shape() const;
  // Its rows are without the padding, which is all that some ranks may have.
  Window window(int64_t band, int rank) const;
};

using PieceFilter = std::function<bool(const Piece&)>;

// A layer for the optimizers that work on whole matrices: one in a transformer's block, or any of an MLP.
struct DenseLayer {
  std::string name;
  int64_t layer = 0;
  int64_t outputs = 0;  // both without padding
  int64_t inputs = 0;
  Slot weight;
  Slot bias;  // only an MLP's
};

// Supplies the values of a piece from its element `first` on.
using PieceSource = std::function<void(const Piece& piece, int64_t first, std::span<float> values)>;

// What the gradients of a replica's ranks are to each other.
enum class Sharing : uint8_t {
  kSplit,    // of different weights
  kCopied,   // of the same weights, and equal
  kPartial,  // of the same weights, and to be added up
};

// A run of parameters whose gradients are finished at the same time, and so are reduced together.
struct Bucket {
  int64_t first = 0;
  int64_t size = 0;
  bool decays = false;
  Sharing sharing = Sharing::kSplit;
};

class ParameterTable {
 public:
  // Each bucket's size is a multiple of `granule`. `ranks` is how many a replica has.
  ParameterTable(int64_t granule, int ranks) : granule_(granule), ranks_(ranks) {}

  // Adds a parameter that stacks a rank's parts of `pieces`, each padded along its split to a multiple of so many.
  // A piece that is not split is padded along all its dimensions.
  Slot add(std::vector<Piece> pieces, int64_t multiple = 1);
  void add_dense_layer(DenseLayer layer) { dense_layers_.push_back(std::move(layer)); }
  // Makes a bucket of all that was added since the last one, if anything was.
  void close_bucket(bool decays, Sharing sharing = Sharing::kSplit);

  const std::vector<Piece>& pieces() const { return pieces_; }
  const std::vector<DenseLayer>& dense_layers() const { return dense_layers_; }
  // The longest stretches that hold only such pieces, with the gaps after them.
  std::vector<Slot> stretches_where(const PieceFilter& wanted) const;
  // Tied and padded weights do not count.
  int64_t count_parameters() const;
  // In the order in which a backward pass finishes them.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  // The stretches between parameters, which no operation writes.
  const std::vector<Slot>& gaps() const { return gaps_; }
  int64_t size() const { return size_; }

 private:
  void pad_to(int64_t multiple);

  int64_t granule_;
  int ranks_;
  int64_t size_ = 0;
  std::vector<Piece> pieces_;
  std::vector<DenseLayer> dense_layers_;
  std::vector<Bucket> buckets_;
  std::vector<Slot> gaps_;
};

// Elements `first` onwards of a window. It asks the source for no more than the rows that they lie in.
void read_window(const PieceSource& source, const Piece& piece, const Window& window, int64_t first,
                 std::span<float> values);

// A new model's values for elements `first` onwards of a piece. They follow from the seed, its name and their place.
void draw_initial_values(uint64_t seed, const Piece& piece, int64_t first, std::span<float> values);

}  // namespace trainer
