// The driver, and the device that this rank would compute on.
#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "comm/job.h"
#include "doctor/checks.h"
#include "kernels/devices.h"

namespace trainer {
namespace {

Finding judge_driver(const GpuCensus& gpus, bool gpu_is_needed) {
  if (gpus.count > 0)
    return {"driver", fmt::format("supports CUDA {}, and shows {}", gpus.driver, counted(gpus.count, "GPU"))};
  // With a faulty driver, "auto" would quietly train on the CPU of a machine that was taken for its GPUs.
  if (gpu_is_needed || gpus.is_faulty) return Finding::failure("driver", gpus.why_none, gpus.remedy);
  return Finding::warning("driver", gpus.why_none + ", so runs use the CPU", "for a GPU, " + gpus.remedy);
}

Finding describe(const DeviceInfo& device) {
  return {"device", fmt::format("{}{}; {} free", device.name,
                                device.kind == DeviceKind::kCpu ? ", with " + device.instruction_set : "",
                                format_bytes(device.free_bytes))};
}

}  // namespace

OpenedDevice check_device(const std::string& device, Job& job) {
  OpenedDevice opened;
  const GpuCensus gpus = device == "cpu" ? GpuCensus{} : find_gpus();
  if (device != "cpu") opened.findings.push_back(judge_driver(gpus, device == "cuda"));
  const bool on_gpu = gpus.count > 0 || device == "cuda";
  try {
    if (gpus.count > 0) opened.backend = open_gpu(job.local_rank());
    if (!on_gpu) opened.backend = open_cpu(job.threads());
    if (opened.backend) opened.findings.push_back(describe(opened.backend->info()));
  } catch (const Error& error) {
    opened.findings.push_back(Finding::failure("device", error.what(),
                                               "see in nvidia-smi that the GPU is free; CUDA_VISIBLE_DEVICES picks "
                                               "others, and \"device\": \"cpu\" does without"));
  }

  const std::vector<std::string> kinds = job.all_gather(on_gpu ? "a GPU" : "the CPU");
  if (kinds[job.rank()] != kinds.front()) {
    opened.findings.push_back(
        Finding::failure("agreement", fmt::format("it takes {}, and rank 0 {}", kinds[job.rank()], kinds.front()),
                         "mend the driver where there is no GPU, or leave that host out"));
  }
  return opened;
}

}  // namespace trainer
