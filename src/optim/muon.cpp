// Muon: each matrix moves along its momentum made roughly orthogonal, as far as AdamW would move it.
//
// The momentum lies in slices like any other state. Only the direction is gathered, so that each matrix can be given
// whole to one replica; the others contribute zeros to a sum that hands the result back. Sharded gradients have
// no room for the whole direction, so there each replica fetches one batch of matrices at a time.
#include <algorithm>
#include <cmath>
#include <map>

#include "base/dealing.h"
#include "kernels/algebra.h"
#include "kernels/exact_sum.h"
#include "optim/matrix_exchange.h"
#include "optim/optimizer.h"

namespace trainer {
namespace {

struct MuonOptions {
  double momentum = 0;
  bool nesterov = false;
  int64_t iterations = 0;
};

// A GPU takes as many matrices together as have this many elements. That fills it, bounds the memory, and leaves
// enough batches to share out. A CPU gains nothing from a batch, which would only fall out of its caches.
constexpr int64_t kBatchElements = 1 << 23;

// The ranks of a replica stack their parts of a matrix along the split. The order of the rows makes no difference, nor
// does transposing. One of an adapter's two matrices is not split.
struct Matrix {
  Matrix(const Parameter& parameter, int ranks)
      : parameter(&parameter),
        part(parameter.local_slot()),
        parts(parameter.split == Split::kNone ? 1 : ranks),
        is_transposed(parts > 1 && parameter.split == Split::kColumns),
        rows(parts * (is_transposed ? part.cols : part.rows)),
        cols(is_transposed ? part.rows : part.cols) {}

  int64_t size() const { return rows * cols; }
  int64_t side() const { return std::min(rows, cols); }
  Block own_in(const Tensor& flat) const {
    return is_transposed ? Block(part.in(flat)).transposed() : Block(part.in(flat));
  }

  const Parameter* parameter;
  Slot part;  // this rank's
  int parts;
  bool is_transposed;
  int64_t rows, cols;  // when stacked
};

// Matrices of one shape, which go through the iteration together.
struct MatrixBatch {
  std::vector<Matrix> learning(int64_t frozen_layers) const {
    std::vector<Matrix> left = matrices;
    std::erase_if(left, [&](const Matrix& matrix) { return matrix.parameter->layer < frozen_layers; });
    return left;
  }

  std::vector<Matrix> matrices;
  int owner = 0;
};

// A product's bits may follow the size of its batch, so the number of replicas has no say here.
std::vector<MatrixBatch> cut_into_batches(const std::vector<Matrix>& matrices, int64_t most_elements) {
  std::map<std::pair<int64_t, int64_t>, std::vector<Matrix>> by_shape;
  for (const Matrix& matrix : matrices) by_shape[{matrix.rows, matrix.cols}].push_back(matrix);
  std::vector<MatrixBatch> batches;
  for (const auto& [shape, alike] : by_shape) {
    const int64_t total = std::ssize(alike);
    const int64_t count = ceil_div(total, std::max<int64_t>(1, most_elements / alike.front().size()));
    for (int64_t i = 0; i < count; ++i)
      batches.push_back({{alike.begin() + total * i / count, alike.begin() + total * (i + 1) / count}});
  }
  return batches;
}

class Muon final : public MatrixMethod {
 public:
  Muon(const MuonOptions& options, const OptimizerParts& parts)
      : options_(options),
        shards_(parts.shards),
        tensor_parallel_(parts.shards.mesh().tensor_parallel),
        backend_(parts.backend) {
    std::vector<Matrix> matrices;
    for (const Parameter& parameter : shards_.table().parameters()) {
      if (takes(parameter)) matrices.emplace_back(parameter, tensor_parallel_.count);
    }
    std::ranges::copy_if(shards_.table().buckets(), std::back_inserter(buckets_), [&](const Bucket& bucket) {
      return std::ranges::count(matrices, bucket.first, [](const Matrix& matrix) { return matrix.part.offset; }) > 0;
    });
    batches_ = cut_into_batches(matrices, parts.memory.is_host() ? 0 : kBatchElements);
    deal_batches();
    take_memory(parts.dtype, parts.memory);
  }

  bool takes(const Parameter& parameter) const override {
    return parameter.role == Parameter::Role::kDenseWeight || parameter.role == Parameter::Role::kRouter;
  }

  void update(const UpdateContext& context, const std::vector<Slice>& slices, Optimizer& optimizer) override {
    optimizer.fold_into_momentum(context, slices, options_.momentum, options_.nesterov);
    if (exchange_) {
      orthogonalise_in_turns(context.gradient, context.frozen_layers);
    } else {
      orthogonalise_in_place(context.gradient, context.frozen_layers);
    }
    optimizer.descend(context, slices, context.gradient, context.lr, /*decays=*/true);
  }

 private:
  void orthogonalise_in_place(const Tensor& direction, int64_t frozen_layers) {
    shards_.gather(direction, buckets_);
    for (const MatrixBatch& batch : batches_) {
      const std::vector<Matrix> learning = batch.learning(frozen_layers);
      if (batch.owner != shards_.mesh().data_parallel.index) {
        for (const Matrix& matrix : learning) backend_.zero(matrix.part.in(direction));
      } else if (!learning.empty()) {
        orthogonalise(learning, direction);
      }
    }
    Ticket last;
    for (const Bucket& bucket : buckets_) last = shards_.start_sum(direction.elements(bucket.first, bucket.size));
    last.wait();
  }

  // In each turn, every replica takes the next of its batches.
  void orthogonalise_in_turns(const Tensor& packed, int64_t frozen_layers) {
    const Group& replicas = shards_.mesh().data_parallel;
    std::vector<MatrixExchange::Wanted> turns;
    std::vector<std::vector<Matrix>> mine;  // by turn, with their places in the exchange
    std::vector<size_t> turns_taken(replicas.count);
    for (const MatrixBatch& batch : batches_) {
      std::vector<Matrix> learning = batch.learning(frozen_layers);
      if (learning.empty()) continue;
      const size_t turn = turns_taken[batch.owner]++;
      if (turn == turns.size()) turns.emplace_back(replicas.count);
      int64_t place = 0;
      for (Matrix& matrix : learning) {
        turns[turn][batch.owner].push_back(matrix.part);
        matrix.part.offset = place;
        place += MatrixExchange::room_for(matrix.part);
      }
      if (batch.owner == replicas.index) mine.push_back(std::move(learning));
    }
    for (size_t turn = 0; turn < turns.size(); ++turn) {
      exchange_->fetch(turns[turn], packed);
      if (turn < mine.size()) orthogonalise(mine[turn], exchange_->own());
      exchange_->put_back(turns[turn], packed);
    }
  }

  // The dearest go first, so that the cheap ones even the loads out.
  void deal_batches() {
    const auto cost = [](const MatrixBatch& batch) {
      return static_cast<double>(std::ssize(batch.matrices) * batch.matrices[0].size() * batch.matrices[0].side());
    };
    std::ranges::stable_sort(batches_, std::greater(), cost);
    Dealer dealer(shards_.mesh().data_parallel.count);
    for (MatrixBatch& batch : batches_) batch.owner = dealer.deal(cost(batch));
  }

  void take_memory(DType dtype, Memory& memory) {
    int64_t most_matrices = 0, largest = 0, largest_batch = 0, largest_grams = 0, most_room = 0;
    for (const MatrixBatch& batch : batches_) {
      const int64_t count = std::ssize(batch.matrices);
      const Matrix& each = batch.matrices.front();
      most_matrices = std::max(most_matrices, count);
      largest = std::max(largest, each.size());
      largest_batch = std::max(largest_batch, count * each.size());
      largest_grams = std::max(largest_grams, count * each.side() * each.side());
      int64_t room = 0;
      for (const Matrix& matrix : batch.matrices) room += MatrixExchange::room_for(matrix.part);
      most_room = std::max(most_room, room);
    }
    if (shards_.splits_gradients()) exchange_.emplace(shards_, most_room, backend_, memory);
    for (Tensor& iterate : iterates_) iterate = memory.take(Use::kOptimizer, dtype, largest_batch);
    for (Tensor& gram : grams_) gram = memory.take(Use::kOptimizer, dtype, largest_grams);
    squared_norms_ = memory.take(Use::kOptimizer, DType::kI64, most_matrices, exact_sum::kSlots);
    if (tensor_parallel_.count > 1) gathered_ = memory.take(Use::kOptimizer, DType::kF32, largest);
  }

  Block own_rows_of(const Matrix& matrix, const Tensor& whole) const {
    const int64_t rows = whole.rows / matrix.parts;
    return Block(whole.slice(tensor_parallel_.index % matrix.parts * rows, rows));
  }

  // It lasts until the next call. Collective over the replica.
  Tensor stacked(const Matrix& matrix, const Tensor& flat) {
    if (matrix.parts == 1) return matrix.part.in(flat);
    const Tensor whole = gathered_.matrix(matrix.rows, matrix.cols);
    backend_.algebra().copy_block({.to = own_rows_of(matrix, whole), .from = matrix.own_in(flat)});
    tensor_parallel_.communicator->all_gather(whole).wait();
    return whole;
  }

  void orthogonalise(const std::vector<Matrix>& matrices, const Tensor& direction) {
    MatrixAlgebra& algebra = backend_.algebra();
    const int64_t count = std::ssize(matrices);
    const Matrix& each = matrices.front();
    const auto iterate = [&](int64_t i) { return iterates_[0].matrix(each.rows, each.cols, i * each.size()); };
    backend_.zero(squared_norms_.head(count));
    for (int64_t i = 0; i < count; ++i) {
      const Tensor whole = stacked(matrices[i], direction);
      const Tensor squared_norm = squared_norms_.elements(i * exact_sum::kSlots, exact_sum::kSlots);
      algebra.add_products(squared_norm, whole, whole);
      algebra.copy_block({.to = Block(iterate(i)), .from = Block(whole), .squared_norm = squared_norm});
    }
    for (int64_t i = 0; i < options_.iterations; ++i) newton_schulz(each, count);
    for (int64_t i = 0; i < count; ++i) {
      const Parameter& parameter = *matrices[i].parameter;
      const float like_adamw = 0.2F * std::sqrt(static_cast<float>(std::max(parameter.rows, parameter.cols)));
      algebra.copy_block(
          {.to = matrices[i].own_in(direction), .from = own_rows_of(matrices[i], iterate(i)), .factor = like_adamw});
    }
  }

  // x = a x + (b A + c A A) x, where A = x x^T; or the same from the right, if that makes A smaller.
  void newton_schulz(const Matrix& each, int64_t count) {
    constexpr float kA = 3.4445F, kB = -4.7750F, kC = 2.0315F;
    MatrixAlgebra& algebra = backend_.algebra();
    const bool tall = each.rows > each.cols;
    const Tensor x = iterates_[0].matrix(each.rows, each.cols);
    const Tensor change = iterates_[1].matrix(each.rows, each.cols);
    const Tensor gram = grams_[0].matrix(each.side(), each.side());
    const Tensor polynomial = grams_[1].matrix(each.side(), each.side());
    const auto all = [&](const Tensor& first) { return Tensor{first.address, first.dtype, count * first.size()}; };
    algebra.multiply(
        {.out = gram, .left = x, .transpose_left = tall, .right = x, .transpose_right = !tall, .batch = count});
    algebra.multiply({.out = polynomial, .left = gram, .right = gram, .batch = count});
    algebra.combine({all(polynomial), kB, all(gram), kC, all(polynomial)});
    algebra.multiply({.out = change, .left = tall ? x : polynomial, .right = tall ? polynomial : x, .batch = count});
    algebra.combine({all(x), kA, all(x), 1, all(change)});
  }

  MuonOptions options_;
  const Shards& shards_;
  Group tensor_parallel_;
  Backend& backend_;
  std::vector<MatrixBatch> batches_;
  std::vector<Bucket> buckets_;  // which hold the matrices, and nothing else
  std::array<Tensor, 2> iterates_;
  std::array<Tensor, 2> grams_;
  Tensor squared_norms_;
  Tensor gathered_;
  std::optional<MatrixExchange> exchange_;
};

}  // namespace

Method read_muon(Section& optimizer) {
  Method method = read_adamw_beside_matrices(optimizer, "muon_momentum");
  const MuonOptions options{
      optimizer.get("momentum", 0.95, "Muon: the decay of its momentum.", kZeroToBelowOne),
      optimizer.get("nesterov", true, "Muon: whether the momentum is Nesterov's."),
      optimizer.get<int64_t>("ns_steps", 5, "Muon: Newton-Schulz iterations.", {.low = 1, .high = 99})};
  method.make_matrix_method = [=](const OptimizerParts& parts) { return std::make_unique<Muon>(options, parts); };
  return method;
}

}  // namespace trainer
