// The one place that knows which back ends this build has.
#pragma once

#include <memory>
#include <string>

#include "kernels/backend.h"

namespace trainer {

struct GpuCensus {
  int count = 0;
  std::string driver = {};  // the newest version of CUDA that it supports
  // When the count is 0:
  std::string why_none = {};  // no CUDA in this build, no driver, an old driver, no device
  std::string remedy = {};
  bool is_faulty = false;  // there is a driver, but it cannot be used
};

GpuCensus find_gpus();

// How many GPUs a `device` of "auto", "cpu" or "cuda" leaves to use. Throws InputError if it is "cuda" and that is 0,
// or if it is "auto" and the driver is faulty.
int gpus_to_use(const std::string& device);

// The CPU back end computes in fp32 only.
std::unique_ptr<Backend> open_cpu(int threads);

// Takes GPU `local_rank`, or the only one where the launcher shows each rank just its own.
// Throws InputError if there is none for this rank, or it is older than Ampere.
std::unique_ptr<Backend> open_gpu(int local_rank);

// What tells that GPU from all others.
std::string gpu_uuid(int local_rank);

// A GPU with that much memory, for plans on a machine that has none.
std::unique_ptr<Device> imagine_gpu(int64_t bytes);

}  // namespace trainer
