#include <oneapi/dnnl/dnnl.h>

#include "base/error.h"
#include "kernels/cpu/gemm.h"

namespace trainer::cpu {

void gemm(const Gemm& product) {
  const auto& [out, out_stride, left, right, rows, columns, depth, accumulate] = product;
  const dnnl_status_t status =
      dnnl_sgemm(left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', rows, columns, depth, 1, left.data,
                 left.stride, right.data, right.stride, accumulate ? 1 : 0, out, out_stride);
  if (status == dnnl_success) return;
  throw Error("oneDNN could not multiply {} x {} by {} x {}: {}", rows, depth, depth, columns,
              status == dnnl_out_of_memory ? "out of memory" : fmt::format("status {}", static_cast<int>(status)));
}

}  // namespace trainer::cpu
