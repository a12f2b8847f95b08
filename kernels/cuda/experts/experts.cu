// Routing, and the work on rows between the grouped products. Unless it says otherwise, a warp takes a row.
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/routing_rows.h"

namespace trainer::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

LaunchShape warp_for_each(int64_t rows) { return {dim3(ceil_div(rows, kWarps)), kThreads}; }
DEVICE int own_row() { return blockIdx.x * kWarps + threadIdx.x / kWarp; }

struct WarpLanes {
  static DEVICE int first() { return threadIdx.x % kWarp; }
  static DEVICE int count() { return kWarp; }
  static DEVICE float sum(float value) { return across_lanes(value, Sum{}); }
  static DEVICE float max(float value) { return across_lanes(value, Max{}); }
};

// Calls `use(column, fetch(column))` for this lane's packs of a row.
template <class T, class Fetch, class Use>
DEVICE void for_own_packs(int width, Fetch fetch, Use use) {
  for_batches(threadIdx.x % kWarp * kPackSize<T>, width, kWarp * kPackSize<T>, fetch, use);
}

// As templates, this and the backward kernel may hand their lanes to functions that the CPU shares.
template <class Lanes>
__global__ void __launch_bounds__(kThreads) choose_kernel(const Route op) {
  await_earlier_kernels();
  if (own_row() < op.logits.rows) routing_rows::choose(op, own_row(), Lanes{});
}

// A block finds the rows of one expert, and needs nothing from the others: it starts after the choices of all lower
// experts. Each of its warps takes a run of the choices, first to count and then to number them.
__global__ void __launch_bounds__(kWarp* kWarp) sort_kernel(const Route op) {
  await_earlier_kernels();
  __shared__ int lower_in[kWarp], own_in[kWarp];
  const Routing& routing = op.routing;
  const int expert = blockIdx.x, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int choices = routing.tokens.rows;
  const int run = (choices + blockDim.x - 1) / blockDim.x * kWarp;
  const int first = warp * run, end = min(first + run, choices);
  const auto fetch = [&](int at) { return at + lane < end ? int_at(routing.chosen, at + lane) : INT32_MAX; };

  int lower = 0, own = 0;
  for_batches(first, end, kWarp, fetch, [&](int, int chosen) {
    lower += chosen < expert ? 1 : 0;
    own += chosen == expert ? 1 : 0;
  });
  lower = __reduce_add_sync(kAllLanes, lower);
  own = __reduce_add_sync(kAllLanes, own);
  if (lane == 0) {
    lower_in[warp] = lower;
    own_in[warp] = own;
  }
  __syncthreads();
  const int start = __reduce_add_sync(kAllLanes, lane < warps ? lower_in[lane] : 0);
  const int count = __reduce_add_sync(kAllLanes, lane < warps ? own_in[lane] : 0);
  if (threadIdx.x == 0) {
    if (expert == 0) *element<int32_t>(routing.starts, 0) = 0;
    *element<int32_t>(routing.starts, expert + 1) = start + count;
    if (present(op.counts)) *element<int64_t>(op.counts, expert) += count;
  }

  int next = start + __reduce_add_sync(kAllLanes, lane < warp ? own_in[lane] : 0);
  for_batches(first, end, kWarp, fetch, [&](int at, int chosen) {
    const unsigned with_expert = __ballot_sync(kAllLanes, chosen == expert);
    if (chosen == expert) {
      const int row = next + __popc(with_expert & ((1U << lane) - 1));
      *element<int32_t>(routing.rows, at + lane) = row;
      *element<int32_t>(routing.tokens, row) = (at + lane) / static_cast<int>(routing.chosen.cols);
    }
    next += __popc(with_expert);
  });
}

template <class Lanes>
__global__ void __launch_bounds__(kThreads) route_backward_kernel(const RouteBackward op) {
  await_earlier_kernels();
  const int64_t token = own_row();
  if (token >= op.d_logits.rows) return;
  routing_rows::differentiate(op, token, Lanes{}, [&](int column, float value) {
    store_one(op.d_logits.address, op.d_logits.dtype, token * op.d_logits.cols + column, value);
  });
}

template <class T>
struct Gated {
  Pack<T> gate, up;

  static DEVICE Gated fetch(const Tensor& x, int row, int column) {
    return {load(element<T>(x, row, column)), load(element<T>(x, row, static_cast<int>(x.cols) / 2 + column))};
  }
  DEVICE Floats<2> operator[](int i) const { return {gate[i], up[i]}; }
};

template <class T>
__global__ void __launch_bounds__(kThreads) weighted_swiglu_kernel(const WeightedSwiGlu op) {
  await_earlier_kernels();
  if (own_row() >= op.out.rows) return;
  const int row = int_at(op.routing.rows, own_row());
  const float weight = *element<float>(op.routing.weights, own_row());
  const auto fetch = [&](int column) { return Gated<T>::fetch(op.x, row, column); };
  for_own_packs<T>(op.out.cols, fetch, [&](int column, const Gated<T>& x) {
    store(element<T>(op.out, row, column),
          Floats<kPackSize<T>>::from([&](int i) { return weight * SwiGlu::value(x[i]); }));
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) weighted_swiglu_backward_kernel(const WeightedSwiGluBackward op) {
  await_earlier_kernels();
  struct Fetched {
    Gated<T> x;
    Pack<T> d_out;
  };
  if (own_row() >= op.x.rows) return;
  const int row = int_at(op.routing.rows, own_row());
  const int width = op.d_out.cols;
  const float weight = *element<float>(op.routing.weights, own_row());
  const auto fetch = [&](int column) {
    return Fetched{Gated<T>::fetch(op.x, row, column), load(element<T>(op.d_out, row, column))};
  };
  float d_weight = 0;
  for_own_packs<T>(width, fetch, [&](int column, const Fetched& in) {
    Floats<kPackSize<T>> d_gate, d_up;
    UNROLL for (int i = 0; i < kPackSize<T>; ++i) {
      const Floats<2> slopes = SwiGlu::slopes(in.x[i]);
      d_weight += in.d_out[i] * SwiGlu::value(in.x[i]);
      d_gate[i] = weight * in.d_out[i] * slopes[0];
      d_up[i] = weight * in.d_out[i] * slopes[1];
    }
    store(element<T>(op.d_x, row, column), d_gate);
    store(element<T>(op.d_x, row, width + column), d_up);
  });
  d_weight = across_lanes(d_weight, Sum{});
  if (threadIdx.x % kWarp == 0) *element<float>(op.d_weights, own_row()) = d_weight;
}

// A thread takes a pack.
template <class T>
__global__ void __launch_bounds__(kThreads) sum_choices_kernel(const SumChoices op) {
  await_earlier_kernels();
  const int token = own_row();
  const int column = (blockIdx.y * kWarp + threadIdx.x % kWarp) * kPackSize<T>;
  if (token >= op.out.rows || column >= op.out.cols) return;
  Floats<kPackSize<T>> sum{};
  if (present(op.residual)) sum += load(element<T>(op.residual, token, column));
  const auto fetch = [&](int choice) {
    return load(element<T>(op.x, *element<int32_t>(op.rows, token, choice), column));
  };
  for_batches(0, op.rows.cols, 1, fetch, [&](int, const Pack<T>& x) { sum += x; });
  store(element<T>(op.out, token, column), sum);
}

class CudaExperts final : public Experts {
 public:
  explicit CudaExperts(Stream& stream) : stream_(stream) {}

  void route(const Route& op) override {
    stream_.launch_early("choose_experts", choose_kernel<WarpLanes>, warp_for_each(op.logits.rows), op);
    const int64_t warps = std::min<int64_t>(kWarp, ceil_div(op.routing.tokens.rows, kBatch * kWarp));
    stream_.launch_early("sort_by_expert", sort_kernel, {dim3(op.routing.experts()), dim3(warps * kWarp)}, op);
  }

  void route_backward(const RouteBackward& op) override {
    stream_.launch_early("route_backward", route_backward_kernel<WarpLanes>, warp_for_each(op.d_logits.rows), op);
  }

  void grouped_product(const GroupedProduct& op) override { cuda::grouped_product(stream_, op); }
  void grouped_gradient(const GroupedGradient& op) override { cuda::grouped_gradient(stream_, op); }

  void weighted_swiglu(const WeightedSwiGlu& op) override {
    with_element_type(op.out, {op.x}, [&]<class T>(T) {
      stream_.launch_early("weighted_swiglu", weighted_swiglu_kernel<T>, warp_for_each(op.x.rows), op);
    });
  }

  void weighted_swiglu_backward(const WeightedSwiGluBackward& op) override {
    with_element_type(op.d_out, {op.x, op.d_x}, [&]<class T>(T) {
      stream_.launch_early("weighted_swiglu_backward", weighted_swiglu_backward_kernel<T>, warp_for_each(op.x.rows),
                           op);
    });
  }

  void sum_choices(const SumChoices& op) override {
    with_element_type(op.out, {op.x, op.residual}, [&]<class T>(T) {
      LaunchShape shape = warp_for_each(op.out.rows);
      shape.grid.y = ceil_div(op.out.cols, kWarp * kPackSize<T>);
      stream_.launch_early("sum_choices", sum_choices_kernel<T>, shape, op);
    });
  }

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<Experts> make_experts(Stream& stream) { return std::make_unique<CudaExperts>(stream); }

}  // namespace trainer::cuda
