#include "kernels/cpu/team.h"

#include <omp.h>

#include <exception>
#include <stdexcept>

#include "kernels/cpu/memory.h"

namespace trainer::cpu {

void Team::reserve(int64_t floats) {
  if (scratch_.tensor() && floats <= scratch_.tensor().size()) return;  // a run with two models reserves for each
  scratch_ = {};  // so that the old and the new memory are never held together
  scratch_ = allocate(DType::kF32, floats, 1);
}

float* Team::scratch(int64_t floats) const {
  if (floats > scratch_.tensor().size()) throw std::logic_error("an operation is larger than the reserved workload");
  return scratch_.tensor().data<float>();
}

void Team::run(int64_t count, const void* body, Call call) const {
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads_) if (count > 1)
  {
    // oneDNN takes a region of one thread for no region at all, and would start threads of its own, which changes
    // its sums. The setting ends with the region.
    omp_set_num_threads(1);
    const int thread = omp_get_thread_num();
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < count; ++task) {
      try {
        call(body, task, thread);
      } catch (...) {
#pragma omp critical
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace trainer::cpu
