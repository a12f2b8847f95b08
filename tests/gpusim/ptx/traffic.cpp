// What one access by a warp costs: sectors of global memory, and extra passes over the banks of shared memory.
#include <algorithm>

#include "ptx/machine.h"

namespace gpusim {
namespace {

constexpr uint64_t kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

// Lanes that name the same unit share one transfer.
std::span<uint64_t> distinct_units(const Row& addresses, LaneMask lanes, uint64_t unit_bytes, Row& storage) {
  auto* end = storage.begin();
  for_each_lane(lanes, [&](int lane) { *end++ = addresses[lane] / unit_bytes; });
  std::sort(storage.begin(), end);
  return {storage.begin(), std::unique(storage.begin(), end)};
}

}  // namespace

void count_global_access(WorkCounts& counts, const Row& addresses, LaneMask lanes, uint64_t bytes) {
  Row storage;
  counts.global_bytes_fetched += kSectorBytes * distinct_units(addresses, lanes, kSectorBytes, storage).size();
  counts.global_bytes_used += bytes * distinct_units(addresses, lanes, bytes, storage).size();
}

// The banks deliver 128 bytes a pass, so 8-byte accesses go by half-warps and 16-byte ones by quarters.
void count_shared_access(WorkCounts& counts, const Row& addresses, LaneMask lanes, uint64_t bytes) {
  if (!lanes) return;
  ++counts.shared_requests;
  const uint64_t unit_bytes = std::max(bytes, kBankBytes), units_per_pass = kBanks * kBankBytes / unit_bytes;
  for (uint64_t first = 0; first < kLanes; first += units_per_pass) {
    Row storage;
    std::array<int, kBanks> load{};
    int passes = 1;
    for (const uint64_t unit :
         distinct_units(addresses, lanes & low_bits(units_per_pass) << first, unit_bytes, storage)) {
      passes = std::max(passes, ++load[unit % units_per_pass]);
    }
    counts.bank_conflicts += passes - 1;
  }
}

}  // namespace gpusim
