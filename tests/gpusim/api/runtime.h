// What the parts of the CUDA runtime, and the libraries on top of it, share.
#pragma once

#include <cuda_runtime_api.h>

#include "core/diagnostics.h"
#include "core/streams.h"

namespace gpusim {

// Refuses with a CUDA error if there is no device, or if this process was forked after its parent started CUDA.
void start_runtime();
int current_device();
cudaError_t& last_error();

// The stream must belong to `device`, or the call is refused with `status`.
Stream& stream_on(int device, cudaStream_t handle, int status);
inline Stream& any_stream(cudaStream_t handle) { return scheduler().find_stream(handle, current_device()); }

template <class Body>
cudaError_t runtime_call(const char* function, const Body& body) {
  const auto status = answer<cudaError_t>(function, [&] {
    start_runtime();
    body();
  });
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error() = status;
  return status;
}

// For the libraries, which have a status of their own for a runtime that cannot start.
inline void start_runtime_or(int status) {
  try {
    start_runtime();
  } catch (const Refusal& refusal) {
    throw Refusal{status, refusal.reason};
  }
}

}  // namespace gpusim
