#include "kernels/devices.h"

#include "base/error.h"

namespace trainer {

int gpus_to_use(const std::string& device) {
  if (device == "cpu") return 0;
  const GpuCensus gpus = find_gpus();
  if (gpus.count == 0 && device == "cuda") {
    throw InputError("device: \"cuda\" needs a GPU, but {}; {}", gpus.why_none, gpus.remedy);
  }
  return gpus.count;
}

}  // namespace trainer
