#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/memory.h"

namespace trainer::cpu {
namespace {

void sgemm(const Gemm& product) {
  const auto& [out, out_stride, left, right, rows, columns, depth, accumulate] = product;
  const dnnl_status_t status =
      dnnl_sgemm(left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', rows, columns, depth, 1, left.data,
                 left.stride, right.data, right.stride, accumulate ? 1 : 0, out, out_stride);
  if (status == dnnl_success) return;
  throw Error("oneDNN could not multiply {} x {} by {} x {}: {}", rows, depth, depth, columns,
              status == dnnl_out_of_memory ? "out of memory" : fmt::format("status {}", static_cast<int>(status)));
}

// At the size of our blocks, oneDNN's AVX2 kernels read the factors where they lie. Going down rows that are a multiple
// of 2 KiB apart, they use one or two sets of the cache, which can halve their rate.
bool thrashes_cache(const Gemm& product) {
  constexpr int64_t kBadStride = 512;
  static const bool kHasAvx512 = (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core) == dnnl_cpu_isa_avx512_core;
  return !kHasAvx512 && product.left.transposed && !product.right.transposed && product.depth > 0 &&
         (product.left.stride % kBadStride == 0 || product.right.stride % kBadStride == 0);
}

// Copies the left factor, a slice at a time, to rows that are an odd number of cache lines apart.
void sgemm_in_slices(const Gemm& whole) {
  constexpr int64_t kMostRows = 512;
  constexpr int64_t kMostDepth = 128;
  constexpr int64_t kLine = 16;
  // Too large for the stack that OMP_STACKSIZE may leave a thread.
  thread_local const Buffer buffer = allocate(DType::kF32, kMostDepth, kMostRows + kLine);
  auto* copy = buffer.tensor().data<float>();
  for (int64_t row = 0; row < whole.rows; row += kMostRows) {
    for (int64_t done = 0; done < whole.depth; done += kMostDepth) {
      Gemm slice = whole;
      slice.out += row * whole.out_stride;
      slice.rows = std::min(kMostRows, whole.rows - row);
      slice.depth = std::min(kMostDepth, whole.depth - done);
      slice.left = {copy, round_up(slice.rows, 2 * kLine) + kLine, /*transposed=*/true};
      slice.right.data += done * whole.right.stride;
      slice.accumulate |= done > 0;
      for (int64_t k = 0; k < slice.depth; ++k) {
        std::copy_n(whole.left.data + (done + k) * whole.left.stride + row, slice.rows, &copy[k * slice.left.stride]);
      }
      sgemm(slice);
    }
  }
}

}  // namespace

void gemm(const Gemm& product) { thrashes_cache(product) ? sgemm_in_slices(product) : sgemm(product); }

}  // namespace trainer::cpu
