#include "model/misfit.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace trainer {

std::optional<Misfit> find_misfit(const Architecture& model, const DeviceInfo& device) {
  for (const auto& [key, width] : {std::pair{"model.width", model.width}, {"model.ffn_width", model.ffn_width}}) {
    if (width % device.width_multiple == 0) continue;
    return Misfit{
        key, fmt::format("on {}, widths must be multiples of {}, not {}", device.name, device.width_multiple, width)};
  }
  if (device.head_sizes.empty() || std::ranges::count(device.head_sizes, model.heads.size) > 0) return std::nullopt;
  return Misfit{"model.heads", fmt::format("on {}, a head's size must be one of {}, not {}", device.name,
                                           fmt::join(device.head_sizes, ", "), model.heads.size)};
}

}  // namespace trainer
