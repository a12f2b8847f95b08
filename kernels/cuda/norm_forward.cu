// A team of threads holds a whole row in its registers, so the row is read once.
#include <algorithm>

#include "kernels/cuda/amax.cuh"
#include "kernels/cuda/dropout.cuh"
#include "kernels/cuda/reduce.cuh"

namespace trainer::cuda {
namespace {

// For the usual widths a team is a warp or two, and uses the weights that it has loaded for several rows.
struct Narrow {
  static constexpr int kPacks = 4;  // for each thread
  static constexpr int kRows = 4;   // for each team
  static constexpr int kMostThreads = 256;
};

struct Wide {
  static constexpr int kPacks = 8;
  static constexpr int kRows = 1;
  static constexpr int kMostThreads = 512;
};

template <class T, class Layout>
__global__ void __launch_bounds__(Layout::kMostThreads) add_norm_kernel(const AddNorm op, const Mask mask) {
  await_earlier_kernels();
  constexpr int kPacks = Layout::kPacks;
  constexpr int kSize = kPackSize<T>;
  const int width = op.out.cols;
  const int block = gridDim.x - 1 - blockIdx.x;  // the last rows of the branch are still in the L2 cache
  Team team;
  Amax<T> amax(op.amax);
  Pack<T> weight[kPacks] = {};
  Pack<T> bias[kPacks] = {};

#pragma unroll 1
  for (int turn = 0; turn < Layout::kRows; ++turn) {
    // A team without a row stays for the barriers.
    const int row = (block * Layout::kRows + turn) * blockDim.y + threadIdx.y;
    const bool has_row = row < op.out.rows;
    const auto for_own_packs = [&](auto visit) {
      UNROLL for (int p = 0; p < kPacks; ++p) {
        const int column = (p * blockDim.x + threadIdx.x) * kSize;
        if (has_row && column < width) visit(p, column);
      }
    };

    Pack<T> x[kPacks] = {};
    if (present(op.stream)) for_own_packs([&](int p, int column) { x[p] = load(element<T>(op.stream, row, column)); });
    if (present(op.branch)) {
      Pack<T> branch[kPacks] = {};
      for_own_packs([&](int p, int column) { branch[p] = load(element<T>(op.branch, row, column)); });
      for_own_packs([&](int p, int column) {
        const Floats<kSize> kept = mask.apply(branch[p], row, column);
        x[p] = Pack<T>::of(Floats<kSize>::from([&](int i) { return kept[i] * op.branch_scale + x[p][i]; }));
        store(element<T>(op.sum, row, column), x[p]);
      });
    }

    if (op.kind == NormKind::kNone) {
      for_own_packs([&](int p, int column) {
        store(element<T>(op.out, row, column), x[p]);
        amax.see(x[p]);
      });
      continue;
    }

    const auto row_mean = [&](auto term) {
      float sum = 0;
      for_own_packs([&](int p, int) { UNROLL for (int i = 0; i < kSize; ++i) sum += term(x[p][i]); });
      return team.sum(sum) / width;
    };
    const float mean = op.kind == NormKind::kLayer ? row_mean([](float value) { return value; }) : 0;
    const float scale = rsqrtf(row_mean([&](float value) { return (value - mean) * (value - mean); }) + op.eps);
    if (has_row && threadIdx.x == 0) store(element<float>(op.moments, 2 * int64_t{row}), Floats<2>{mean, scale});

    for_own_packs([&](int p, int column) {
      if (turn == 0) {
        weight[p] = load(element<T>(op.weight, column));
        if (present(op.bias)) bias[p] = load(element<T>(op.bias, column));
      }
      const auto out = Pack<T>::of(Floats<kSize>::from(
          [&](int i) { return (x[p][i] - mean) * scale * (weight[p][i] + op.weight_offset) + bias[p][i]; }));
      store(element<T>(op.out, row, column), out);
      amax.see(out);
    });
  }
  amax.raise_by_block();
}

// False if the rows are too wide for this layout.
template <class T, class Layout>
bool try_layout(Stream& stream, const AddNorm& op) {
  constexpr int64_t kUsualThreads = 128;
  const int64_t threads = round_up(ceil_div(op.out.cols, kPackSize<T> * Layout::kPacks), kWarp);
  if (threads > Layout::kMostThreads) return false;
  const int64_t teams = std::max<int64_t>(kUsualThreads / threads, 1);
  const LaunchShape shape{dim3(ceil_div(op.out.rows, teams * Layout::kRows)), dim3(threads, teams)};
  stream.launch_early("add_norm", add_norm_kernel<T, Layout>, shape, op, Mask(op.dropout));
  return true;
}

}  // namespace

void add_norm(Stream& stream, const AddNorm& op) {
  with_element_type(op.out, {op.sum, op.stream, op.branch, op.weight, op.bias}, [&]<class T>(T) {
    if (!try_layout<T, Narrow>(stream, op) && !try_layout<T, Wide>(stream, op)) {
      unsupported("norm of width", op.out.cols);
    }
  });
}

}  // namespace trainer::cuda
