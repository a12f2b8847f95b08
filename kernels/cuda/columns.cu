#include "kernels/cuda/columns.cuh"

namespace trainer::cuda {
namespace {

// The whole GPU waits for this small job, so it is spread thinly: a block takes 128 bytes of every part.
constexpr int kPacks = 8;
constexpr int kSlices = 32;

__global__ void __launch_bounds__(kPacks* kSlices)
    column_sums_kernel(const __grid_constant__ ColumnSums sums, int parts) {
  await_earlier_kernels();
  __shared__ Pack<float> staged[kSlices][kPacks];
  float* total = sums.totals[blockIdx.y];
  if (total == nullptr) return;
  const int column = own_column<float>();
  const bool has_column = column < sums.width;

  Floats<4> sum{};
  for_batches(
      threadIdx.y, has_column ? parts : 0, kSlices,
      [&](int part) { return load(sums.parts + (blockIdx.y * parts + part) * sums.width + column); },
      [&](int, const Pack<float>& term) { sum += term; });
  staged[threadIdx.y][threadIdx.x] = Pack<float>::of(sum);
  __syncthreads();
  if (threadIdx.y > 0 || !has_column) return;
  UNROLL for (int slice = 1; slice < kSlices; ++slice) sum += staged[slice][threadIdx.x];
  if (sums.accumulate) sum += load(total + column);
  store(total + column, sum);
}

}  // namespace

void ColumnSums::add_up(Stream& stream, const ColumnGrid& grid) const {
  int matrices = kMost;
  while (matrices > 0 && totals[matrices - 1] == nullptr) --matrices;
  if (matrices == 0) return;
  const LaunchShape shape{dim3(ceil_div(width, kPacks * kPackSize<float>), matrices), dim3(kPacks, kSlices)};
  stream.launch_early("column_sums", column_sums_kernel, shape, *this, grid.grid.y);
}

}  // namespace trainer::cuda
