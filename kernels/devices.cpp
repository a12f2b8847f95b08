#include "kernels/devices.h"

#include "base/error.h"

namespace trainer {

int gpus_to_use(const std::string& device) {
  if (device == "cpu") return 0;
  const GpuCensus gpus = find_gpus();
  if (gpus.count == 0 && device == "cuda") {
    throw InputError("device: \"cuda\" needs a GPU, but {}; {}", gpus.why_none, gpus.remedy);
  }
  // The machine was most likely taken for its GPUs, and on its CPU a run would take weeks without saying why.
  if (gpus.is_faulty) throw InputError("device: {}; {}, or ask for the device \"cpu\"", gpus.why_none, gpus.remedy);
  return gpus.count;
}

}  // namespace trainer
