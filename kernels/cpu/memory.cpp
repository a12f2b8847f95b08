#include "kernels/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"

namespace trainer::cpu {

Buffer allocate(DType dtype, int64_t rows, int64_t cols) {
  constexpr int64_t kHugePage = int64_t{2} << 20;

  int64_t bytes = 0;
  const bool countable = rows >= 0 && cols >= 0 && !__builtin_mul_overflow(rows, cols, &bytes) &&
                         !__builtin_mul_overflow(bytes, size_of(dtype), &bytes);
  const bool large = bytes >= kHugePage;
  void* address = nullptr;
  if (!countable || posix_memalign(&address, large ? kHugePage : kAlignment, std::max<int64_t>(bytes, 1)) != 0) {
    const double gibibytes = static_cast<double>(rows) * static_cast<double>(cols) * size_of(dtype) * 0x1p-30;
    throw Error("out of memory: cannot allocate {:.2f} GiB for {} x {} elements", gibibytes, rows, cols);
  }
  // Walking down a matrix's columns misses the TLB at every row on small pages. A refusal only costs that speed.
  if (large) madvise(address, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {{address, dtype, rows, cols}, std::free};
}

}  // namespace trainer::cpu
