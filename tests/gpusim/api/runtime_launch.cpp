// The CUDA runtime: the registration code that nvcc generates, and kernel launches.
#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <span>

#include "api/runtime.h"
#include "core/settings.h"
#include "ptx/fatbin.h"
#include "ptx/interpreter.h"
#include "ptx/module.h"

namespace gpusim {
namespace {

struct Binary {
  const void* fatbin;
  std::unique_ptr<Module> module{};
  int architecture = 0;
};

// Attributes are set for each device.
struct LoadedKernel {
  Kernel kernel;
  int architecture;
  uint64_t max_dynamic_shared;
};

struct Registry {
  std::mutex mutex;
  std::list<Binary> binaries;
  std::map<const void*, std::pair<Binary*, std::string>> names;  // by host stub
  std::map<std::pair<const void*, int>, LoadedKernel> loaded;
};

Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

LoadedKernel& load_kernel(const void* stub) {
  Registry& r = registry();
  const std::lock_guard lock(r.mutex);
  const std::pair key(stub, current_device());
  if (const auto found = r.loaded.find(key); found != r.loaded.end()) return found->second;
  require(r.names.contains(stub), cudaErrorInvalidDeviceFunction, "the function is not a kernel");
  const auto& [binary, name] = r.names[stub];
  if (!binary->module) {
    auto image = extract_ptx(binary->fatbin, settings().architecture);
    require(image.has_value(), cudaErrorNoKernelImageForDevice);
    binary->module = std::make_unique<Module>(std::move(image->text));
    binary->architecture = image->architecture;
  }
  Kernel kernel = decode_kernel(*binary->module, name, current_device());
  const uint64_t dynamic_shared = kSharedWithoutOptIn - kernel.static_shared_bytes;
  return r.loaded[key] = {std::move(kernel), binary->architecture, dynamic_shared};
}

uint64_t max_threads_of(const Kernel& kernel) { return kernel.max_threads ? kernel.max_threads : kMaxThreadsPerBlock; }

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// A stack, because the arguments of a launch may launch. It has no destructor, which static ones would outlive.
thread_local std::array<Configuration, 16> configurations;
thread_local size_t configuration_count = 0;

void launch(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes, cudaStream_t handle,
            bool starts_early = false) {
  const LoadedKernel& loaded = load_kernel(stub);
  const Kernel& kernel = loaded.kernel;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  require(grid.x && grid.y && grid.z && grid.x <= 0x7fffffff && grid.y <= 65535 && grid.z <= 65535,
          cudaErrorInvalidConfiguration, kernel.name, " has a grid of ", grid.x, " x ", grid.y, " x ", grid.z,
          " blocks");
  require(threads && threads <= kMaxThreadsPerBlock && block.z <= 64, cudaErrorInvalidConfiguration, kernel.name,
          " has a block of ", block.x, " x ", block.y, " x ", block.z, " threads");
  require(threads <= max_threads_of(kernel), cudaErrorInvalidValue, threads, " threads exceed the launch bounds of ",
          kernel.name);
  require(shared_bytes <= loaded.max_dynamic_shared, cudaErrorInvalidValue, shared_bytes,
          " bytes of dynamic shared memory exceed the limit of ", loaded.max_dynamic_shared, " for ", kernel.name);
  Launch work{&kernel, current_device(), {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared_bytes,
              {},      starts_early};
  work.parameters.resize(kernel.parameter_bytes);
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    std::memcpy(&work.parameters[kernel.parameters[i].offset], arguments[i], kernel.parameters[i].bytes);
  }
  scheduler().enqueue(stream_on(current_device(), handle, cudaErrorInvalidResourceHandle),
                      {kernel.name, [work = std::move(work)] { run_kernel(work); }});
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc chose these names.
extern "C" {

void** __cudaRegisterFatBinary(void* fatbin) {
  const std::lock_guard lock(registry().mutex);
  return reinterpret_cast<void**>(&registry().binaries.emplace_back(Binary{fatbin}));
}

void __cudaRegisterFunction(void** binary, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  {
    const std::lock_guard lock(registry().mutex);
    registry().names[stub] = {reinterpret_cast<Binary*>(binary), name};
  }
  if (std::getenv("GPUSIM_DECODE_ALL")) answer<cudaError_t>(__func__, [&] { load_kernel(stub); });
}

// Variables are found by name in the PTX, and nothing is loaded or unloaded ahead of need.
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.at(configuration_count++) = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const Configuration& top = configurations.at(--configuration_count);
  std::tie(*grid, *block, *shared_bytes, *stream) = std::tie(top.grid, top.block, top.shared_bytes, top.stream);
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return runtime_call(__func__, [&] { launch(stub, grid, block, arguments, shared_bytes, stream); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  return runtime_call(__func__, [&] {
    bool starts_early = false;
    for (const cudaLaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      if (attribute.id != cudaLaunchAttributeProgrammaticStreamSerialization) {
        unsupported("the launch attribute ", attribute.id);
      }
      starts_early = attribute.val.programmaticStreamSerializationAllowed != 0;
    }
    launch(stub, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, config->stream, starts_early);
  });
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return runtime_call(__func__, [&] {
    LoadedKernel& loaded = load_kernel(stub);
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return;  // a hint
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) unsupported("the function attribute ", attribute);
    require(value >= 0 && value <= settings().shared_per_block - static_cast<int>(loaded.kernel.static_shared_bytes),
            cudaErrorInvalidValue, value, " bytes of dynamic shared memory do not fit this device");
    loaded.max_dynamic_shared = value;
  });
}

// PTX does not show how many registers a kernel needs, so this and the next leave them out.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return runtime_call(__func__, [&] {
    const LoadedKernel& loaded = load_kernel(stub);
    *attributes = {};
    attributes->sharedSizeBytes = loaded.kernel.static_shared_bytes;
    attributes->localSizeBytes = loaded.kernel.local_bytes;
    attributes->maxThreadsPerBlock = static_cast<int>(max_threads_of(loaded.kernel));
    attributes->maxDynamicSharedSizeBytes = static_cast<int>(loaded.max_dynamic_shared);
    attributes->ptxVersion = loaded.architecture;
    attributes->binaryVersion = settings().architecture;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return runtime_call(__func__, [&] {
    const LoadedKernel& loaded = load_kernel(stub);
    require(threads > 0, cudaErrorInvalidValue, "a block without threads");
    const auto shared = static_cast<int>(loaded.kernel.static_shared_bytes + shared_bytes + 1024);
    *blocks = std::min(settings().threads_per_multiprocessor / std::max(threads, 64),
                       settings().shared_per_multiprocessor / shared);
    if (shared_bytes > loaded.max_dynamic_shared) *blocks = 0;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* stub, int threads,
                                                          size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, stub, threads, shared_bytes, 0);
}
