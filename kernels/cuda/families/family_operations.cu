#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/families/family_operations.h"

namespace trainer::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kElementwiseThreads) soft_cap_kernel(const SoftCap op) {
  const int column = own_column<T>();
  const float per_cap = 1 / op.cap;
  const auto fetch = [&](int row) { return load(element<T>(op.x, row, column)); };
  const auto use = [&](int row, const Pack<T>& x) {
    store(element<T>(op.out, row, column),
          Floats<kPackSize<T>>::from([&](int i) { return op.cap * tanhf(x[i] * per_cap); }));
  };
  if (column < op.x.cols) for_own_rows(op.x.rows, fetch, use);
}

// A pack of an operation's input, and of the gradient of its result.
template <class T>
struct Pair {
  Pack<T> x, d_out;

  static DEVICE Pair fetch(const Tensor& x, const Tensor& d_out, int row, int column) {
    return {load(element<T>(x, row, column)), load(element<T>(d_out, row, column))};
  }
};

template <class T>
__global__ void __launch_bounds__(kElementwiseThreads) soft_cap_backward_kernel(const SoftCapBackward op) {
  const int column = own_column<T>();
  const float per_cap = 1 / op.cap;
  const auto fetch = [&](int row) { return Pair<T>::fetch(op.x, op.gradient, row, column); };
  const auto use = [&](int row, const Pair<T>& in) {
    store(element<T>(op.gradient, row, column), Floats<kPackSize<T>>::from([&](int i) {
            const float share = tanhf(in.x[i] * per_cap);
            return in.d_out[i] * (1 - share * share);
          }));
  };
  if (column < op.x.cols) for_own_rows(op.x.rows, fetch, use);
}

constexpr int kTokensPerBlock = kElementwiseThreads / kWarp;

// A warp adds up `term(token, column)`, which is of one pack, over a token's queries and over its keys.
template <class T, class Term>
DEVICE void sum_sides(const NormAcrossHeads& op, const Tensor& sums, Term term) {
  const int token = blockIdx.x * kTokensPerBlock + threadIdx.y;
  if (token >= op.unnormed.rows) return;
  const int queries = op.heads.query * op.heads.size;
  float of_queries = 0;
  float of_keys = 0;
  for (int column = threadIdx.x * kPackSize<T>; column < op.unnormed.cols; column += kWarp * kPackSize<T>) {
    const float share = term(token, column);
    of_queries += column < queries ? share : 0;
    of_keys += column < queries ? 0 : share;
  }
  const Floats<2> totals{across_lanes(of_queries, Sum{}), across_lanes(of_keys, Sum{})};
  if (threadIdx.x == 0) store(element<float>(sums, op.index, 2 * token), totals);
}

template <class T>
__global__ void __launch_bounds__(kElementwiseThreads) sum_across_heads_kernel(const NormAcrossHeads op) {
  sum_sides<T>(op, op.squares, [&](int token, int column) {
    const Pack<T> x = load(element<T>(op.qkv, token, column));
    float sum = 0;
    UNROLL for (int i = 0; i < kPackSize<T>; ++i) sum += x[i] * x[i];
    return sum;
  });
}

template <class T>
__global__ void __launch_bounds__(kElementwiseThreads)
    sum_across_heads_backward_kernel(const NormAcrossHeadsBackward op) {
  sum_sides<T>(op.forward, op.products, [&](int token, int column) {
    const auto in = Pair<T>::fetch(op.forward.unnormed, op.d_qkv, token, column);
    const Pack<T> weight = load(element<T>(op.forward.weight, column));
    float sum = 0;
    UNROLL for (int i = 0; i < kPackSize<T>; ++i) sum += in.d_out[i] * weight[i] * in.x[i];
    return sum;
  });
}

// The queries or the keys, whichever a column is of.
class Side {
 public:
  DEVICE Side(const NormAcrossHeads& op, int column)
      : index_(column < op.heads.query * op.heads.size ? 0 : 1),
        per_element_(1.0F / static_cast<int>((index_ == 0 ? op.heads.query : op.heads.key_value) * op.heads.size *
                                             op.squares.rows)) {}

  DEVICE float mean(const Tensor& sums, int token) const {
    float total = 0;
#pragma unroll 1
    for (int part = 0; part < sums.rows; ++part) total += *element<float>(sums, part, 2 * token + index_);
    return total * per_element_;
  }
  DEVICE float scale(const NormAcrossHeads& op, int token) const { return rsqrtf(mean(op.squares, token) + op.eps); }

 private:
  int index_;
  float per_element_;
};

template <class T>
__global__ void __launch_bounds__(kElementwiseThreads) norm_across_heads_kernel(const NormAcrossHeads op) {
  const int column = own_column<T>();
  if (column >= op.unnormed.cols) return;
  const Side side(op, column);
  const Pack<T> weight = load(element<T>(op.weight, column));
  const auto fetch = [&](int token) { return load(element<T>(op.qkv, token, column)); };
  for_own_rows(op.qkv.rows, fetch, [&](int token, const Pack<T>& x) {
    const float scale = side.scale(op, token);
    store(element<T>(op.unnormed, token, column), x);
    store(element<T>(op.qkv, token, column),
          Floats<kPackSize<T>>::from([&](int i) { return x[i] * scale * weight[i]; }));
  });
}

template <class T>
__global__ void __launch_bounds__(kElementwiseThreads)
    norm_across_heads_backward_kernel(const NormAcrossHeadsBackward op, const ColumnSums d_weight) {
  const int column = own_column<T>();
  Floats<kPackSize<T>> sums[1] = {};
  if (column < op.forward.unnormed.cols) {
    const Side side(op.forward, column);
    const Pack<T> weight = load(element<T>(op.forward.weight, column));
    const auto fetch = [&](int token) { return Pair<T>::fetch(op.forward.unnormed, op.d_qkv, token, column); };
    for_own_rows(op.d_qkv.rows, fetch, [&](int token, const Pair<T>& in) {
      const float scale = side.scale(op.forward, token);
      const float along = side.mean(op.products, token) * scale;
      store(element<T>(op.d_qkv, token, column), Floats<kPackSize<T>>::from([&](int i) {
              const float normalised = in.x[i] * scale;
              sums[0][i] += in.d_out[i] * normalised;
              return scale * (in.d_out[i] * weight[i] - normalised * along);
            }));
    });
  }
  if (present(op.d_weight)) d_weight.leave_part(sums);
}

LaunchShape over_elements(const Tensor& x) { return elementwise_grid(x.dtype, x.rows, x.cols).shape(); }
LaunchShape over_tokens(const Tensor& x) {
  return {dim3(ceil_div(x.rows, kTokensPerBlock)), dim3(kWarp, kTokensPerBlock)};
}

class CudaFamilyOperations final : public FamilyOperations {
 public:
  explicit CudaFamilyOperations(Stream& stream) : stream_(stream) {}

  void soft_cap(const SoftCap& op) override {
    with_element_type(op.x, {op.out},
                      [&]<class T>(T) { stream_.launch("soft_cap", soft_cap_kernel<T>, over_elements(op.x), op); });
  }

  void soft_cap_backward(const SoftCapBackward& op) override {
    with_element_type(op.x, {op.gradient}, [&]<class T>(T) {
      stream_.launch("soft_cap_backward", soft_cap_backward_kernel<T>, over_elements(op.x), op);
    });
  }

  void sum_across_heads(const NormAcrossHeads& op) override {
    with_element_type(op.qkv, {}, [&]<class T>(T) {
      stream_.launch("sum_across_heads", sum_across_heads_kernel<T>, over_tokens(op.qkv), op);
    });
  }

  void norm_across_heads(const NormAcrossHeads& op) override {
    with_element_type(op.unnormed, {op.qkv, op.weight}, [&]<class T>(T) {
      stream_.launch("norm_across_heads", norm_across_heads_kernel<T>, over_elements(op.unnormed), op);
    });
  }

  void sum_across_heads_backward(const NormAcrossHeadsBackward& op) override {
    with_element_type(op.d_qkv, {op.forward.unnormed, op.forward.weight}, [&]<class T>(T) {
      stream_.launch("sum_across_heads_backward", sum_across_heads_backward_kernel<T>, over_tokens(op.d_qkv), op);
    });
  }

  // Its column sums are narrower than those of a bias on `qkv`, for which every workload has room.
  void norm_across_heads_backward(const NormAcrossHeadsBackward& op) override {
    const Tensor& x = op.forward.unnormed;
    const ColumnGrid grid = elementwise_grid(x.dtype, x.rows, x.cols, static_cast<bool>(op.d_weight));
    with_element_type(x, {op.d_qkv, op.forward.weight}, [&]<class T>(T) {
      const auto d_weight = ColumnSums::put_off(stream_, grid, {op.d_weight.data<float>()}, x.cols, op.accumulate);
      stream_.launch("norm_across_heads_backward", norm_across_heads_backward_kernel<T>,
                     grid.shape(op.d_weight ? 1 : 0), op, d_weight);
    });
  }

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<FamilyOperations> make_family_operations(Stream& stream) {
  return std::make_unique<CudaFamilyOperations>(stream);
}

}  // namespace trainer::cuda
