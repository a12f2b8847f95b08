// Kernels that may start while the one before them is still running.
#include "harness.h"

using gpusim::DeviceArray;

namespace {

__device__ void await_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__global__ void increment(int* counter, bool reads_first) {
  if (!reads_first) await_earlier_kernels();
  const int before = *counter;
  await_earlier_kernels();
  *counter = before + 1;
}

// If it ends at once, the kernel after it no longer waits for the one before it.
__global__ void idle(int*, bool ends_at_once) {
  if (!ends_at_once) await_earlier_kernels();
}

void launch_early(void (*kernel)(int*, bool), int* counter, bool bug) {
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, 1, 0, nullptr, &overlap, 1};
  OK(cudaLaunchKernelEx(&config, kernel, counter, bug));
}

}  // namespace

FAULT(load_before_the_wait, "before griddepcontrol.wait") {
  const DeviceArray<int> counter(1, 0);
  launch_early(increment, counter.data(), false);
  launch_early(increment, counter.data(), bug);
  EXPECT(counter.holds_only(2));
}

FAULT(end_without_the_wait, "ends without griddepcontrol.wait") {
  launch_early(idle, nullptr, bug);
  OK(cudaDeviceSynchronize());
}
