// The operations on flat vectors: the gradient's norm, the update, the hash, and changes of number format.
#include <cmath>

#include "kernels/cuda/vectors.cuh"

namespace trainer::cuda {
namespace {

__global__ void __launch_bounds__(kVectorThreads) add_squares_kernel(int64_t* sum, const float* x, int64_t size) {
  float squares = 0;
  for_own_elements<4>(
      size, [&](int64_t index) { return load(x + index); },
      [&](int64_t, const Pack<float>& pack) {
        UNROLL for (int i = 0; i < 4; ++i) squares = fmaf(pack[i], pack[i], squares);
      });
  squares = Team().sum(squares);
  if (threadIdx.x == 0) add_exactly(sum, squares);
}

template <class T>
__global__ void __launch_bounds__(kVectorThreads) add_parts_kernel(T* total, const T* parts, int count, int64_t size) {
  constexpr int kSize = kPackSize<T>;
  const auto sum_at = [&](int64_t index) {
    Floats<kSize> sum{};
    for (int part = 0; part < count; ++part) sum += load(parts + part * size + index);
    return sum;
  };
  for_own_elements<kSize>(size, sum_at, [&](int64_t index, const Floats<kSize>& sum) { store(total + index, sum); });
}

// What the gradient counts for after clipping; NaN if the update must not happen.
DEVICE float clip_factor(const Update& op) {
  const float norm = root_of(op.squared_norm);
  return !isfinite(norm) ? NAN : op.clip_norm > 0 ? fminf(1, op.clip_norm / (norm + 1e-6F)) : 1;
}

// What AdamW's step has in common for all elements.
struct AdamConstants {
  float decay;       // 1 - lr * weight_decay
  float step_size;   // lr / correction1
  float correction;  // 1 / sqrt(correction2)
};

DEVICE void adamw_step(const Update& op, const AdamConstants& adam, float gradient, float& weight, float& first,
                       float& second) {
  first += (gradient - first) * (1 - op.beta1);
  second = op.beta2 * second + (1 - op.beta2) * gradient * gradient;
  weight = weight * adam.decay - adam.step_size * (first / (sqrtf(second) * adam.correction + op.eps));
}

DEVICE void sgd_step(const Update& op, float gradient, float& weight, float& momentum) {
  gradient += op.weight_decay * weight;
  if (present(op.first_moment)) {
    momentum = op.beta1 * momentum + gradient;
    gradient = op.nesterov ? gradient + op.beta1 * momentum : momentum;
  }
  weight -= op.lr * gradient;
}

template <UpdateRule kRule>
__global__ void __launch_bounds__(kVectorThreads)
    update_kernel(const Update op, int64_t size, const AdamConstants adam) {
  constexpr bool kSteps = kRule != UpdateRule::kNone;
  const float clip = kSteps ? clip_factor(op) : 1;
  if (isnan(clip)) return;

  const int64_t end = min(size, (blockIdx.x + 1) * kNormBlock);
  // Five loads at once are enough. And with one copy of the arithmetic, no element can be rounded unlike another.
#pragma unroll 1
  for (int64_t index = blockIdx.x * kNormBlock + 4 * threadIdx.x; index < end; index += 4 * kVectorThreads) {
    const auto read = [&](const Tensor& vector, bool used) {
      const Pack<float> pack = used && present(vector) ? load(element<float>(vector, index)) : Pack<float>{};
      return Floats<4>::from([&](int i) { return pack[i]; });
    };
    const auto write = [&](const Tensor& vector, bool used, const Floats<4>& values) {
      if (used && present(vector)) store(element<float>(vector, index), values);
    };
    Floats<4> weights = read(op.weights, true);
    const Floats<4> gradient = read(op.gradient, kSteps);
    Floats<4> first = read(op.first_moment, kSteps);
    Floats<4> second = read(op.second_moment, kRule == UpdateRule::kAdamW);
    Floats<4> average = read(op.average, true);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (kRule == UpdateRule::kAdamW) adamw_step(op, adam, gradient[i] * clip, weights[i], first[i], second[i]);
      if (kRule == UpdateRule::kSgd) sgd_step(op, gradient[i] * clip, weights[i], first[i]);
      average[i] += (weights[i] - average[i]) * op.average_rate;
    }
    write(op.weights, kSteps, weights);
    write(op.first_moment, kSteps, first);
    write(op.second_moment, kRule == UpdateRule::kAdamW, second);
    write(op.average, true, average);
    if (present(op.rounded)) store(element<Bf16>(op.rounded, index), weights);
  }
}

__global__ void __launch_bounds__(kVectorThreads) momentum_kernel(const Update op, int64_t size) {
  const float clip = clip_factor(op);
  if (isnan(clip)) return;
  struct Fetched {
    Pack<float> gradient, mean;
  };
  for_own_elements<4>(
      size,
      [&](int64_t index) {
        return Fetched{load(element<float>(op.gradient, index)), load(element<float>(op.first_moment, index))};
      },
      [&](int64_t index, const Fetched& in) {
        const auto gradient = Floats<4>::from([&](int i) { return __fmul_rn(in.gradient[i], clip); });
        const auto mean =
            Floats<4>::from([&](int i) { return fmaf(gradient[i] - in.mean[i], 1 - op.beta1, in.mean[i]); });
        store(element<float>(op.first_moment, index), mean);
        store(element<float>(op.gradient, index), Floats<4>::from([&](int i) {
                return op.nesterov ? fmaf(mean[i] - gradient[i], op.beta1, gradient[i]) : mean[i];
              }));
      });
}

DEVICE longlong2& fixed_pair(int64_t* vector, int64_t index) { return *reinterpret_cast<longlong2*>(vector + index); }

__global__ void __launch_bounds__(kVectorThreads) add_fixed_point_kernel(const AddFixedPoint op, int64_t size) {
  struct Fetched {
    Pack<float, 2> x;
    longlong2 total;
  };
  int64_t* totals = element<int64_t>(op.total, 0);
  bool out_of_range = false;
  const auto to_fixed = [&](float x) {
    const bool in_range = fabsf(x) < op.limit;
    out_of_range |= !in_range;
    return in_range ? __float2ll_rn(x * kFixedPointScale) : 0;
  };
  for_own_elements<2>(
      size,
      [&](int64_t index) {
        return Fetched{load<2>(element<float>(op.x, index)), op.accumulate ? fixed_pair(totals, index) : longlong2{}};
      },
      [&](int64_t index, const Fetched& in) {
        fixed_pair(totals, index) = {in.total.x + to_fixed(in.x[0]), in.total.y + to_fixed(in.x[1])};
      });
  if (__syncthreads_or(out_of_range) != 0 && threadIdx.x == 0) add_exactly(element<int64_t>(op.squared_norm, 0), NAN);
}

__global__ void __launch_bounds__(kVectorThreads) add_hash_kernel(const AddHash op, int64_t size) {
  unsigned long long sum = 0;
  for_own_elements<4>(
      size, [&](int64_t index) { return load(element<float>(op.x, index)); },
      [&](int64_t index, const Pack<float>& pack) {
        UNROLL for (int i = 0; i < 4; ++i) sum += AddHash::term(__float_as_uint(pack[i]), op.first + index + i);
      });
  UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (threadIdx.x % kWarp == 0) atomicAdd(static_cast<unsigned long long*>(op.hash.address), sum);
}

__global__ void __launch_bounds__(kVectorThreads) from_fixed_point_kernel(float* to, int64_t* from, int64_t size) {
  for_own_elements<2>(
      size, [&](int64_t index) { return fixed_pair(from, index); },
      [&](int64_t index, const longlong2& pair) {
        constexpr float kUnit = 1 / kFixedPointScale;
        store(to + index, Floats<2>{__ll2float_rn(pair.x) * kUnit, __ll2float_rn(pair.y) * kUnit});
      });
}

__global__ void __launch_bounds__(kVectorThreads) to_bf16_kernel(Bf16* to, const float* from, int64_t size) {
  for_own_elements<4>(
      size, [&](int64_t index) { return load(from + index); },
      [&](int64_t index, const Pack<float>& pack) { store(to + index, Pack<Bf16, 4>::of(pack)); });
}

}  // namespace

void add_squares(Stream& stream, const Tensor& sum, const Tensor& x) {
  stream.launch("add_squares", add_squares_kernel, vector_shape(x.size()), sum.data<int64_t>(), x.data<float>(),
                x.size());
}

void update(Stream& stream, const Update& op) {
  if (op.rule == UpdateRule::kMomentum) {
    return stream.launch("momentum", momentum_kernel, vector_shape(op.weights.size()), op, op.weights.size());
  }
  const auto kernel = op.rule == UpdateRule::kAdamW ? update_kernel<UpdateRule::kAdamW>
                      : op.rule == UpdateRule::kSgd ? update_kernel<UpdateRule::kSgd>
                                                    : update_kernel<UpdateRule::kNone>;
  stream.launch("update", kernel, vector_shape(op.weights.size()), op, op.weights.size(),
                {1 - op.lr * op.weight_decay, op.lr / op.correction1, 1 / std::sqrt(op.correction2)});
}

void add_fixed_point(Stream& stream, const AddFixedPoint& op) {
  stream.launch("add_fixed_point", add_fixed_point_kernel, vector_shape(op.x.size()), op, op.x.size());
}

void add_hash(Stream& stream, const AddHash& op) {
  stream.launch("add_hash", add_hash_kernel, vector_shape(op.x.size()), op, op.x.size());
}

void add_parts(Stream& stream, const Tensor& total, const Tensor& parts) {
  with_element_type(total, {parts}, [&]<class T>(T) {
    stream.launch("add_parts", add_parts_kernel<T>, vector_shape(total.size()), total.data<T>(), parts.data<T>(),
                  parts.rows, parts.cols);
  });
}

void convert(Stream& stream, const Tensor& to, const Tensor& from) {
  if (from.dtype == DType::kI64) {
    stream.launch("convert", from_fixed_point_kernel, vector_shape(to.size()), to.data<float>(), from.data<int64_t>(),
                  to.size());
  } else {
    stream.launch("convert", to_bf16_kernel, vector_shape(to.size()), to.data<Bf16>(), from.data<float>(), to.size());
  }
}

}  // namespace trainer::cuda
