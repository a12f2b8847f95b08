// The CUDA runtime: start and end, errors, devices.
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <utility>

#include "api/runtime.h"
#include "core/counters.h"
#include "core/settings.h"

namespace gpusim {
namespace {

std::atomic<bool> started = false, forked_after_start = false;
thread_local int thread_device = 0;

// The library is loaded before the program, so this runs after the program's own static destructors.
const struct Finisher {
  ~Finisher() {
    if (!started || forked_after_start) return;
    scheduler().finish_at_exit();
    write_report();
  }
} kFinisher;

struct ErrorText {
  cudaError_t error;
  const char *name, *description;
};

#define GPUSIM_ERROR(error, description) \
  { error, #error, description }
constexpr ErrorText kErrorTexts[] = {
    GPUSIM_ERROR(cudaSuccess, "no error"),
    GPUSIM_ERROR(cudaErrorInvalidValue, "invalid argument"),
    GPUSIM_ERROR(cudaErrorMemoryAllocation, "out of memory"),
    GPUSIM_ERROR(cudaErrorInitializationError, "initialization error"),
    GPUSIM_ERROR(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    GPUSIM_ERROR(cudaErrorInvalidSymbol, "invalid device symbol"),
    GPUSIM_ERROR(cudaErrorInvalidDeviceFunction, "invalid device function"),
    GPUSIM_ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    GPUSIM_ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    GPUSIM_ERROR(cudaErrorNoKernelImageForDevice, "no kernel image is available for execution on the device"),
    GPUSIM_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    GPUSIM_ERROR(cudaErrorNotReady, "device not ready"),
    GPUSIM_ERROR(cudaErrorUnknown, "unknown error")};

const ErrorText& text_of(cudaError_t error) {
  for (const ErrorText& text : kErrorTexts) {
    if (text.error == error) return text;
  }
  return kErrorTexts[std::size(kErrorTexts) - 1];
}

cudaDeviceProp properties_of(int device) {
  const Settings& s = settings();
  require(device >= 0 && device < s.device_count(), cudaErrorInvalidDevice);
  cudaDeviceProp p{};
  std::snprintf(p.name, sizeof p.name, "gpusim sm_%d", s.architecture);
  p.pciBusID = 1 + s.visible_devices[device];
  p.uuid.bytes[0] = static_cast<char>(p.pciBusID);
  p.major = s.architecture / 10;
  p.minor = s.architecture % 10;
  p.totalGlobalMem = s.memory_bytes;
  p.totalConstMem = 64 << 10;
  p.l2CacheSize = 4 << 20;
  p.multiProcessorCount = s.multiprocessors;
  p.warpSize = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = kMaxThreadsPerBlock;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = 0x7fffffff;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = s.threads_per_multiprocessor;
  p.maxBlocksPerMultiProcessor = s.threads_per_multiprocessor / 64;
  p.sharedMemPerBlock = kSharedWithoutOptIn;
  p.sharedMemPerBlockOptin = s.shared_per_block;
  p.sharedMemPerMultiprocessor = s.shared_per_multiprocessor;
  p.unifiedAddressing = p.canMapHostMemory = p.concurrentKernels = p.streamPrioritiesSupported = 1;
  return p;
}

size_t attribute_of(const cudaDeviceProp& p, cudaDeviceAttr attribute) {
  const std::pair<cudaDeviceAttr, size_t> values[] = {
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrL2CacheSize, p.l2CacheSize},
      {cudaDevAttrPciBusId, p.pciBusID},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, p.maxGridSize[2]},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrUnifiedAddressing, p.unifiedAddressing},
      {cudaDevAttrPageableMemoryAccess, p.pageableMemoryAccess},
      {cudaDevAttrCooperativeLaunch, p.cooperativeLaunch},
      {cudaDevAttrComputeMode, cudaComputeModeDefault},
      // The simulator has no clock, so that no rate can be derived from it.
      {cudaDevAttrClockRate, 0},
      {cudaDevAttrMemoryClockRate, 0}};
  for (const auto& [known, value] : values) {
    if (known == attribute) return value;
  }
  unsupported("the device attribute ", attribute);
}

}  // namespace

void start_runtime() {
  require(!forked_after_start, cudaErrorInitializationError, "this process was forked after CUDA had started");
  require(settings().device_count() > 0, cudaErrorNoDevice);
  if (!started.exchange(true)) pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
}

int current_device() { return thread_device; }

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

Stream& stream_on(int device, cudaStream_t handle, int status) {
  Stream& stream = any_stream(handle);
  require(stream.device() == device, status, "the stream belongs to device ", stream.device(), ", not ", device);
  return stream;
}

}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaGetLastError() { return std::exchange(last_error(), cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error(); }
const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).description; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&] { *count = settings().device_count(); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call(__func__, [&] { *device = thread_device; });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call(__func__, [&] {
    require(device >= 0 && device < settings().device_count(), cudaErrorInvalidDevice);
    thread_device = device;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call(__func__, [&] { *properties = properties_of(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return runtime_call(__func__, [&] { *value = static_cast<int>(attribute_of(properties_of(device), attribute)); });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  return runtime_call(__func__, [&] { std::snprintf(text, length, "0000:%02X:00.0", properties_of(device).pciBusID); });
}
