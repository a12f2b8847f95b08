// A block takes a token. One pass over its two rows of logits finds their divergence, and leaves the student's
// gradient.
#include <algorithm>

#include "kernels/cuda/objectives/distillation.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/distillation_row.h"

namespace trainer::cuda {
namespace {

constexpr int kMostThreads = 512;

template <class T>
struct BothPacks {
  Pack<T> student, teacher;
};

DEVICE float log_softmax(float scaled_logit, const DistillationRow::Softmax& softmax) {
  return scaled_logit - softmax.largest - softmax.log_sum;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 1) distillation_kernel(const DistillationLoss op) {
  constexpr int kSize = kPackSize<T>;
  const int token = blockIdx.x;
  const int target = int_at(op.student.part.targets, token);
  const int count = target == kNoTarget ? 0 : op.student.own_vocab();
  const int shared = target == kNoTarget ? 0 : op.teacher.own_vocab();
  const int target_column = target - op.student.first_id();
  const float scale = op.student.logit_scale;
  const DistillationRow row = distillation_row(op, token);
  T* logits = element<T>(op.student.part.logits, token, 0);
  const T* taught = element<T>(op.teacher.part.logits, token, 0);

  float divergence = 0;
  for_batches(
      threadIdx.x * kSize, op.student.part.logits.cols, blockDim.x * kSize,
      [&](int column) {
        return BothPacks<T>{load(logits + column), load(taught + column)};
      },
      [&](int column, const BothPacks<T>& packs) {
        Floats<kSize> gradient;
        UNROLL for (int i = 0; i < kSize; ++i) {
          const float log_q = log_softmax(packs.student[i] * scale, row.student);
          const float log_p = log_softmax(packs.teacher[i] * scale, row.teacher);
          const float p = column + i < shared ? exponential(log_p) : 0;
          const float term = column + i < shared ? p * (log_p - log_q) : 0;
          divergence += term;
          // A term that is not finite makes the gradient so too.
          float slope = (exponential(log_q) - p) * row.per_difference + term * 0;
          if (op.ce_weight > 0) {
            const float label = column + i == target_column ? 1 : 0;
            slope += (exponential(log_softmax(packs.student[i], row.plain)) - label) * row.per_miss;
          }
          gradient[i] = column + i < count ? slope : 0;
        }
        if (op.student.part.gradient_scale > 0) store(logits + column, gradient);
      });
  Team team;
  divergence = team.sum(divergence);
  if (threadIdx.x != 0 || target == kNoTarget) return;
  const float cross_entropy = op.student.index == 0 ? row.cross_entropy : 0;
  add_exactly(element<int64_t>(op.loss, 0), op.divergence_weight() * divergence + op.ce_weight * cross_entropy);
  add_exactly(element<int64_t>(op.divergence, 0), divergence);
  add_exactly(element<int64_t>(op.cross_entropy, 0), cross_entropy);
}

}  // namespace

void distillation_loss(Stream& stream, const DistillationLoss& op) {
  const Tensor& logits = op.student.part.logits;
  with_element_type(logits, {op.teacher.part.logits}, [&]<class T>(T) {
    const int64_t threads = round_up(ceil_div(logits.cols, kBatch * kPackSize<T>), kWarp);
    stream.launch("distillation_loss", distillation_kernel<T>,
                  {dim3(logits.rows), dim3(std::min<int64_t>(threads, kMostThreads))}, op);
  });
}

}  // namespace trainer::cuda
