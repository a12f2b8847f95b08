#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/amax.cuh"
#include "kernels/cuda/columns.cuh"

namespace trainer::cuda {
namespace {

// What a pack of outputs is made from.
template <class T, int kInputs>
struct Inputs {
  Pack<T> packs[kInputs];

  static DEVICE Inputs fetch(const Tensor& x, int row, int column) {
    Inputs inputs;
    UNROLL for (int k = 0; k < kInputs; ++k) inputs.packs[k] = load(address(x, row, column, k));
    return inputs;
  }

  static DEVICE T* address(const Tensor& x, int row, int column, int k) {
    return element<T>(x, row, k * (static_cast<int>(x.cols) / kInputs) + column);
  }

  DEVICE Floats<kInputs> operator[](int i) const {
    return Floats<kInputs>::from([&](int k) { return packs[k][i]; });
  }
};

template <class T, class Function>
__global__ void __launch_bounds__(kElementwiseThreads) activate_kernel(const Activate op) {
  await_earlier_kernels();
  using X = Inputs<T, Function::kInputs>;
  const int column = own_column<T>();
  Amax<T> amax(op.amax);
  const auto fetch = [&](int row) { return X::fetch(op.x, row, column); };
  const auto use = [&](int row, const X& x) {
    const auto out = Pack<T>::of(Floats<kPackSize<T>>::from([&](int i) { return Function::value(x[i]); }));
    store(element<T>(op.out, row, column), out);
    amax.see(out);
  };
  if (column < op.out.cols) for_own_rows(op.out.rows, fetch, use);
  amax.raise_by_block();
}

template <class T, class Function>
__global__ void __launch_bounds__(kElementwiseThreads)
    activate_backward_kernel(const ActivateBackward op, const ColumnSums d_bias) {
  await_earlier_kernels();
  constexpr int kInputs = Function::kInputs;
  using X = Inputs<T, kInputs>;
  struct Fetched {
    X x;
    Pack<T> d_out;
  };

  const int column = own_column<T>();
  Floats<kPackSize<T>> sums[kInputs] = {};
  Amax<T> amax(op.amax);
  const auto fetch = [&](int row) {
    return Fetched{X::fetch(op.x, row, column), load(element<T>(op.d_out, row, column))};
  };
  const auto use = [&](int row, const Fetched& in) {
    Floats<kPackSize<T>> d_x[kInputs];
    UNROLL for (int i = 0; i < kPackSize<T>; ++i) {
      const Floats<kInputs> slopes = Function::slopes(in.x[i]);
      UNROLL for (int k = 0; k < kInputs; ++k) d_x[k][i] = in.d_out[i] * slopes[k];
    }
    UNROLL for (int k = 0; k < kInputs; ++k) {
      const auto pack = Pack<T>::of(d_x[k]);
      store(X::address(op.d_x, row, column, k), pack);
      amax.see(pack);
      sums[k] += d_x[k];
    }
  };
  if (column < op.d_out.cols) for_own_rows(op.d_out.rows, fetch, use);
  if (present(op.d_bias)) d_bias.leave_part(sums);
  amax.raise_by_block();
}

template <class Use>
void with_function(Activation kind, Use use) {
  switch (kind) {
    case Activation::kGelu:
      return use(Gelu{});
    case Activation::kSwiGlu:
      return use(SwiGlu{});
    case Activation::kRelu:
      return use(Relu{});
    case Activation::kTanh:
      return use(Tanh{});
    case Activation::kSigmoid:
      return use(Sigmoid{});
    case Activation::kGeGlu:
      return use(GeGlu{});
  }
}

}  // namespace

void activate(Stream& stream, const Activate& op) {
  const ColumnGrid grid = elementwise_grid(op.out.dtype, op.out.rows, op.out.cols);
  with_element_type(op.out, {op.x}, [&]<class T>(T) {
    with_function(op.kind, [&]<class Function>(Function) {
      stream.launch_early("activate", activate_kernel<T, Function>, grid.shape(), op);
    });
  });
}

void activate_backward(Stream& stream, const ActivateBackward& op) {
  const int64_t width = op.d_out.cols;
  const ColumnGrid grid = elementwise_grid(op.d_out.dtype, op.d_out.rows, width, static_cast<bool>(op.d_bias));
  with_element_type(op.d_out, {op.x, op.d_x}, [&]<class T>(T) {
    with_function(op.kind, [&]<class Function>(Function) {
      const int sums = op.d_bias ? Function::kInputs : 0;
      const auto total = [&](int k) { return k < sums ? op.d_bias.data<float>() + k * width : nullptr; };
      const auto d_bias = ColumnSums::put_off(stream, grid, {total(0), total(1)}, width, op.accumulate);
      stream.launch_early("activate_backward", activate_backward_kernel<T, Function>, grid.shape(sums), op, d_bias);
    });
  });
}

ScratchSize activation_scratch(const Workload& workload) {
  return elementwise_grid(workload.dtype, workload.tokens, workload.ffn_width, /*with_sums=*/true)
      .scratch(SwiGlu::kInputs);
}

}  // namespace trainer::cuda
