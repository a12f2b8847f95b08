#pragma once

#include <vector>

#include "comm/communicator.h"
#include "kernels/exact_sum.h"
#include "kernels/memory.h"

namespace trainer {

// A few exact sums on the device, whose values the host needs before it can go on.
class DeviceSums {
 public:
  DeviceSums(int64_t count, Backend& backend, Memory& memory)
      : backend_(backend),
        device_(memory.take(Use::kScratch, DType::kI64, count, exact_sum::kSlots)),
        host_(memory.take_host(Use::kScratch, DType::kI64, count * exact_sum::kSlots)) {}

  void clear() { backend_.zero(device_); }
  Tensor operator[](int64_t index) const { return device_.elements(index * exact_sum::kSlots, exact_sum::kSlots); }

  // Collective.
  void reduce(const Group& group) { group.communicator->all_reduce(device_).wait(); }

  // Waits for the device.
  std::vector<double> read() {
    backend_.copy(host_, device_);
    backend_.synchronize();
    std::vector<double> values(device_.rows);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = exact_sum::value_of(host_.data<int64_t>() + i * exact_sum::kSlots);
    return values;
  }

 private:
  Backend& backend_;
  Tensor device_;
  Tensor host_;
};

}  // namespace trainer
