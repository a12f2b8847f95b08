// A block takes a row of logits. It keeps as much of the row as fits in shared memory while it finds the softmax's
// denominator, so that writing the gradient reads only the rest again.
#include <math_constants.h>

#include <algorithm>
#include <cfloat>

#include "kernels/cuda/reduce.cuh"
#include "kernels/softmax_stats.h"

namespace trainer::cuda {
namespace {

constexpr int kMostThreads = 1024;

// Of the logits that a thread has seen.
struct RunningStats {
  float largest = -FLT_MAX;  // not infinite, so that a logit of minus infinity can be taken from it
  float exponentials = 0;    // the sum of exp(logit - largest)
  float sum = 0;

  // Only the first `count` elements are logits.
  template <int N, class Values>
  DEVICE void add(const Values& pack, int count) {
    float raised = largest;
    UNROLL for (int i = 0; i < N; ++i) raised = i < count ? fmaxf(raised, pack[i]) : raised;
    raise_to(raised);
    UNROLL for (int i = 0; i < N; ++i) {
      if (i >= count) continue;
      exponentials += exponential(pack[i] - largest);
      sum += pack[i];
    }
  }

  DEVICE void raise_to(float raised) {
    exponentials *= exponential(largest - raised);
    largest = raised;
  }
};

// Calls `use(column, fetch(column))` for this thread's packs before column `end`.
template <class T, class Fetch, class Use>
DEVICE void for_own_packs(int end, Fetch fetch, Use use) {
  for_batches(threadIdx.x * kPackSize<T>, end, blockDim.x * kPackSize<T>, fetch, use);
}

template <class T>
DEVICE bool owns_pack(int column) {
  return column / kPackSize<T> % blockDim.x == threadIdx.x;
}

// The first `kept_columns` of the row stay in shared memory, each pack with the thread that loaded it.
// The loops come close to using up the instruction rate, so they leave two packs for their owners to see to afterwards:
// the target's, and the ragged one in which the vocabulary ends.
template <class T>
__global__ void __launch_bounds__(kMostThreads) cross_entropy_kernel(const CrossEntropy op, int kept_columns) {
  constexpr int kSize = kPackSize<T>;
  __shared__ float target_logit;
  // Last row first: what the head's product wrote last is still in the cache.
  const int row = gridDim.x - 1 - blockIdx.x;
  const int vocab = op.vocab;
  const int target = int_at(op.targets, row);
  T* logits = element<T>(op.logits, row, 0);
  T* kept = dynamic_shared<T>();

  if (op.gradient_scale > 0) {
    // Packs that will get no gradient are never read either.
    const int first = target == kNoTarget ? 0 : round_up(vocab, kSize);
    for (int column = first + threadIdx.x * kSize; column < op.logits.cols; column += blockDim.x * kSize) {
      store(logits + column, Pack<T>{});
    }
  }
  if (target == kNoTarget) return;

  const int target_column = target / kSize * kSize;
  const int ragged_column = vocab / kSize * kSize;
  const bool owns_target = owns_pack<T>(target_column);
  const bool owns_ragged = ragged_column < vocab && owns_pack<T>(ragged_column);
  const Pack<T> target_pack = owns_target ? load(logits + target_column) : Pack<T>{};
  const Pack<T> ragged_pack = owns_ragged ? load(logits + ragged_column) : Pack<T>{};

  RunningStats running;
  for_own_packs<T>(
      ragged_column, [&](int column) { return load(logits + column); },
      [&](int column, const Pack<T>& pack) {
        if (column < kept_columns) store(kept + column, pack);
        running.add<kSize>(pack, kSize);
      });
  if (owns_ragged) running.add<kSize>(ragged_pack, vocab - ragged_column);
  UNROLL for (int i = 0; i < kSize; ++i) {
    if (owns_target && target_column + i == target) target_logit = target_pack[i];
  }
  __syncthreads();
  Team team;
  running.raise_to(team.max(running.largest));
  const Floats<2> totals = team.reduce<2>({running.exponentials, running.sum}, Sum{});

  const SoftmaxStats all{running.largest, totals[0], totals[1], target_logit};
  const float loss = loss_of(all, op);
  if (threadIdx.x == 0) add_exactly(element<int64_t>(op.loss, 0), loss);
  if (!(op.gradient_scale > 0)) return;

  const float scale = isfinite(loss) ? op.gradient_scale : CUDART_NAN_F;
  const float per_exponential = slope_per_exponential(all, op, scale);
  const float smoothed = scale * op.smoothing / vocab;
  const auto gradient_of = [&](const Pack<T>& pack) {
    return Floats<kSize>::from(
        [&](int i) { return exponential(pack[i] - running.largest) * per_exponential - smoothed; });
  };
  for_own_packs<T>(
      ragged_column, [&](int column) { return column < kept_columns ? load(kept + column) : load(logits + column); },
      [&](int column, const Pack<T>& pack) { store(logits + column, gradient_of(pack)); });

  const auto write_with_care = [&](int column, const Pack<T>& pack) {
    Floats<kSize> gradient = gradient_of(pack);
    UNROLL for (int i = 0; i < kSize; ++i) {
      if (column + i == target) gradient[i] -= scale * (1 - op.smoothing);
      if (column + i >= vocab) gradient[i] = 0;
    }
    store(logits + column, gradient);
  };
  if (owns_target) write_with_care(target_column, target_pack);
  if (owns_ragged) write_with_care(ragged_column, ragged_pack);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) softmax_stats_kernel(const SplitCrossEntropy op) {
  const int row = gridDim.x - 1 - blockIdx.x;
  const int count = op.own_vocab();
  const int target_column = int_at(op.part.targets, row) - op.first_id();
  const T* logits = element<T>(op.part.logits, row, 0);
  RunningStats running;
  float target_logit = 0;
  for_own_packs<T>(
      count, [&](int column) { return load(logits + column); },
      [&](int column, const Pack<T>& stored) {
        const auto pack = Floats<kPackSize<T>>::from([&](int i) { return stored[i] * op.logit_scale; });
        running.add<kPackSize<T>>(pack, count - column);
        UNROLL for (int i = 0; i < kPackSize<T>; ++i) target_logit =
            column + i == target_column ? pack[i] : target_logit;
      });
  Team team;
  running.raise_to(team.max(running.largest));
  const Floats<2> totals = team.reduce<2>({running.exponentials, running.sum}, Sum{});
  target_logit = team.sum(target_logit);
  if (threadIdx.x == 0)
    store(element<float>(op.stats, op.index, 4 * row), Floats<4>{running.largest, totals[0], totals[1], target_logit});
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) split_cross_entropy_kernel(const SplitCrossEntropy split) {
  const CrossEntropy& op = split.part;
  const int row = blockIdx.x;
  const int target = int_at(op.targets, row);
  const auto stats_of = [&](int part) {
    const Pack<float> pack = load(element<float>(split.stats, part, 4 * row));
    return SoftmaxStats{pack[0], pack[1], pack[2], pack[3]};
  };
  SoftmaxStats all = stats_of(0);
  for (int part = 1; part < split.stats.rows; ++part) all = merged(all, stats_of(part));
  const float loss = loss_of(all, op);
  if (threadIdx.x == 0 && target != kNoTarget && present(op.loss)) add_exactly(element<int64_t>(op.loss, 0), loss);
  if (!(op.gradient_scale > 0)) return;

  const int count = target == kNoTarget ? 0 : split.own_vocab();
  const int target_column = target - split.first_id();
  const float weight = present(split.token_weights) ? *element<float>(split.token_weights, row) : 1;
  const float scale = isfinite(loss) ? op.gradient_scale * split.logit_scale * weight : CUDART_NAN_F;
  const float per_exponential = slope_per_exponential(all, op, scale);
  const float smoothed = scale * op.smoothing / op.vocab;
  T* logits = element<T>(op.logits, row, 0);
  for_own_packs<T>(
      op.logits.cols, [&](int column) { return column < count ? load(logits + column) : Pack<T>{}; },
      [&](int column, const Pack<T>& pack) {
        store(logits + column, Floats<kPackSize<T>>::from([&](int i) {
                const float label = smoothed + (column + i == target_column ? scale * (1 - op.smoothing) : 0);
                const float below_largest = pack[i] * split.logit_scale - all.largest;
                return column + i < count ? exponential(below_largest) * per_exponential - label : 0;
              }));
      });
}

// A row that leaves room for a second block on the multiprocessor takes half of the threads, so that one block can
// compute while the other waits. The row alone decides, because the order of its sums follows from this.
int64_t threads_for(int64_t row_bytes) {
  constexpr int64_t kHalfOfSharedMemory = 112 * 1024;
  if (row_bytes > kHalfOfSharedMemory) return kMostThreads;
  return std::min<int64_t>(round_up(ceil_div(row_bytes, kBatch * kPackBytes), kWarp), kMostThreads / 2);
}

}  // namespace

void cross_entropy(Stream& stream, const CrossEntropy& op) {
  with_element_type(op.logits, {}, [&]<class T>(T) {
    const int64_t row_bytes = round_up(op.vocab, kPackSize<T>) * sizeof(T);
    const int64_t room = stream.shared_limit() - kMostStaticSharedBytes;
    const int64_t kept_bytes = op.gradient_scale > 0 ? std::min(row_bytes, room) : 0;
    stream.launch("cross_entropy", cross_entropy_kernel<T>,
                  {dim3(op.logits.rows), dim3(threads_for(row_bytes)), kept_bytes}, op, kept_bytes / sizeof(T));
  });
}

void softmax_stats(Stream& stream, const SplitCrossEntropy& op) {
  with_element_type(op.part.logits, {}, [&]<class T>(T) {
    const LaunchShape shape{dim3(op.part.logits.rows), dim3(threads_for(op.part.logits.cols * sizeof(T)))};
    stream.launch("softmax_stats", softmax_stats_kernel<T>, shape, op);
  });
}

void split_cross_entropy(Stream& stream, const SplitCrossEntropy& op) {
  with_element_type(op.part.logits, {}, [&]<class T>(T) {
    const int64_t threads = op.part.gradient_scale > 0 ? threads_for(op.part.logits.cols * sizeof(T)) : kWarp;
    stream.launch("split_cross_entropy", split_cross_entropy_kernel<T>, {dim3(op.part.logits.rows), dim3(threads)}, op);
  });
}

}  // namespace trainer::cuda
