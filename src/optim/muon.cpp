// Muon: each matrix moves along its momentum made roughly orthogonal, as far as AdamW would move it.
//
// The momentum lies in slices like any other state. Only the direction is gathered, so that each matrix can be given
// whole to one replica; the others contribute zeros to a sum that hands the result back.
#include <algorithm>
#include <cmath>

#include "base/dealing.h"
#include "kernels/algebra.h"
#include "kernels/exact_sum.h"
#include "optim/optimizer.h"

namespace trainer {
namespace {

struct MuonOptions {
  double momentum = 0;
  bool nesterov = false;
  int64_t iterations = 0;
};

class Muon final : public MatrixMethod {
 public:
  Muon(const MuonOptions& options, const OptimizerParts& parts)
      : options_(options),
        shards_(parts.shards),
        tensor_parallel_(parts.shards.mesh().tensor_parallel),
        backend_(parts.backend) {
    Dealer dealer(shards_.mesh().data_parallel.count);
    int64_t largest = 0;
    int64_t largest_gram = 0;
    for (const Parameter& parameter : shards_.table().parameters()) {
      if (!takes(parameter)) continue;
      const Slot part{parameter.first_section.offset, parameter.sections * parameter.first_section.rows,
                      parameter.first_section.cols};
      const int64_t size = part.size() * tensor_parallel_.count;
      const int64_t side = std::min(part.rows * (parameter.split == Split::kRows ? tensor_parallel_.count : 1),
                                    part.cols * (parameter.split == Split::kColumns ? tensor_parallel_.count : 1));
      matrices_.push_back({&parameter, part, dealer.deal(static_cast<double>(size * side))});
      largest = std::max(largest, size);
      largest_gram = std::max(largest_gram, side * side);
    }
    std::ranges::copy_if(shards_.table().buckets(), std::back_inserter(buckets_), [&](const Bucket& bucket) {
      return std::ranges::count(matrices_, bucket.first, [](const Matrix& matrix) { return matrix.part.offset; }) > 0;
    });
    for (Tensor& iterate : iterates_) iterate = parts.memory.take(Use::kOptimizer, parts.dtype, largest);
    for (Tensor& gram : grams_) gram = parts.memory.take(Use::kOptimizer, parts.dtype, largest_gram);
    squared_norm_ = parts.memory.take(Use::kOptimizer, DType::kI64, exact_sum::kSlots);
    if (tensor_parallel_.count > 1) gathered_ = parts.memory.take(Use::kOptimizer, DType::kF32, largest);
  }

  bool takes(const Parameter& parameter) const override { return parameter.role == Parameter::Role::kDenseWeight; }

  void update(const UpdateContext& context, const std::vector<Slice>& slices, Optimizer& optimizer) override {
    const Tensor& direction = context.gradient;
    optimizer.fold_into_momentum(context, slices, options_.momentum, options_.nesterov);
    shards_.gather(direction, buckets_);
    const Group& replicas = shards_.mesh().data_parallel;
    for (const auto& [parameter, part, owner] : matrices_) {
      if (parameter->layer < context.frozen_layers) continue;
      owner == replicas.index ? orthogonalise(*parameter, part.in(direction)) : backend_.zero(part.in(direction));
    }
    Ticket last;
    for (const Bucket& bucket : buckets_) last = shards_.start_sum(direction.elements(bucket.first, bucket.size));
    last.wait();
    optimizer.descend(context, slices, direction, context.lr, /*decays=*/true);
  }

 private:
  struct Matrix {
    const Parameter* parameter;
    Slot part;  // this rank's
    int owner;
  };

  // The ranks of a replica stack their parts along the split. The order of the rows makes no difference, nor does
  // transposing.
  void orthogonalise(const Parameter& parameter, const Tensor& part) {
    MatrixAlgebra& algebra = backend_.algebra();
    const bool transposes = tensor_parallel_.count > 1 && parameter.split == Split::kColumns;
    const Block own = transposes ? Block(part).transposed() : Block(part);
    const auto own_rows_of = [&](const Tensor& whole) {
      return Block(whole.slice(tensor_parallel_.index * own.rows, own.rows));
    };
    Tensor whole = part;
    if (tensor_parallel_.count > 1) {
      whole = gathered_.matrix(tensor_parallel_.count * own.rows, own.cols);
      algebra.copy_block({.to = own_rows_of(whole), .from = own});
      tensor_parallel_.communicator->all_gather(whole).wait();
    }
    const Tensor x = iterates_[0].matrix(whole.rows, whole.cols);
    backend_.zero(squared_norm_);
    algebra.add_products(squared_norm_, whole, whole);
    algebra.copy_block({.to = Block(x), .from = Block(whole), .squared_norm = squared_norm_});
    for (int64_t i = 0; i < options_.iterations; ++i) newton_schulz(x);
    const float like_adamw = 0.2F * std::sqrt(static_cast<float>(std::max(parameter.rows, parameter.cols)));
    algebra.copy_block({.to = own, .from = own_rows_of(x), .factor = like_adamw});
  }

  // x = a x + (b A + c A A) x, where A = x x^T; or the same from the right, if that makes A smaller.
  void newton_schulz(const Tensor& x) {
    constexpr float kA = 3.4445F, kB = -4.7750F, kC = 2.0315F;
    MatrixAlgebra& algebra = backend_.algebra();
    const bool tall = x.rows > x.cols;
    const int64_t side = std::min(x.rows, x.cols);
    const Tensor gram = grams_[0].matrix(side, side);
    const Tensor polynomial = grams_[1].matrix(side, side);
    const Tensor change = iterates_[1].matrix(x.rows, x.cols);
    algebra.multiply({.out = gram, .left = x, .transpose_left = tall, .right = x, .transpose_right = !tall});
    algebra.multiply({.out = polynomial, .left = gram, .right = gram});
    algebra.combine({polynomial, kB, gram, kC, polynomial});
    algebra.multiply({.out = change, .left = tall ? x : polynomial, .right = tall ? polynomial : x});
    algebra.combine({x, kA, x, 1, change});
  }

  MuonOptions options_;
  const Shards& shards_;
  Group tensor_parallel_;
  Backend& backend_;
  std::vector<Matrix> matrices_;
  std::vector<Bucket> buckets_;  // which hold them, and nothing else
  std::array<Tensor, 2> iterates_;
  std::array<Tensor, 2> grams_;
  Tensor squared_norm_;
  Tensor gathered_;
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
