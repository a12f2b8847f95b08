// Checks the result of each collective, and measures its bandwidth.
#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/text.h"
#include "comm/job.h"
#include "doctor/checks.h"
#include "doctor/trial.h"

namespace trainer {
namespace {

struct Collective {
  const char* name;
  Ticket (Communicator::*run)(const Tensor&);
  bool sums;
  bool spreads;  // every rank gets every part
};

constexpr Collective kCollectives[] = {{"all_reduce", &Communicator::all_reduce, true, true},
                                       {"reduce_scatter", &Communicator::reduce_scatter, true, false},
                                       {"all_gather", &Communicator::all_gather, false, true}};

// Small whole numbers, of which at most eight to an element are not zero, so that any sum is exact even in bf16.
float term(int rank, int ranks, int64_t element) {
  return (element + rank) % ranks < 8 ? static_cast<float>(1 + (element + int64_t{3} * rank) % 13) : 0;
}

int64_t count_wrong(const Collective& collective, DType dtype, Backend& backend, const Group& group) {
  const int64_t part = round_up(ceil_div(100'000, group.count), 8);
  std::vector<float> mine(part * group.count);
  for (int64_t i = 0; i < std::ssize(mine); ++i) mine[i] = term(group.index, group.count, i);
  Trial trial(backend, dtype, {});
  const Tensor tensor = trial.filled(dtype, std::ssize(mine), 1, mine);
  (group.communicator->*collective.run)(tensor).wait();

  const std::vector<double> values = trial.read(tensor);
  int64_t wrong = 0;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const auto owner = static_cast<int>(i / part);
    if (!collective.spreads && owner != group.index) continue;
    double expected = 0;
    for (int rank = 0; rank < group.count; ++rank)
      expected += collective.sums || rank == owner ? term(rank, group.count, i) : 0;
    wrong += values[i] != expected ? 1 : 0;
  }
  return wrong;
}

// The best of a few tries, each as the slowest rank saw it.
double seconds_for(const Collective& collective, const Tensor& tensor, Backend& backend, Communicator& communicator,
                   Job& job) {
  constexpr int kTries = 3;
  double best = INFINITY;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    backend.synchronize();
    job.barrier();
    const auto started = std::chrono::steady_clock::now();
    (communicator.*collective.run)(tensor).wait();
    backend.synchronize();
    double slowest = 0;
    for (const std::string& seconds :
         job.all_gather(fmt::format("{}", Seconds(std::chrono::steady_clock::now() - started).count()))) {
      slowest = std::max(slowest, std::stod(seconds));
    }
    best = std::min(best, slowest);
  }
  return best;
}

// As nccl-tests' "bus bandwidth": the bytes that each rank sends, so that it does not change with their number.
std::string bandwidth(const Collective& collective, Backend& backend, Communicator& communicator, Job& job) {
  constexpr int64_t kMostElements = 1 << 26;
  constexpr double kLongEnough = 0.02;
  for (int64_t elements = 1 << 18;; elements *= 4) {
    Trial trial(backend, DType::kF32, {});
    const Tensor tensor = trial.zeros(DType::kF32, round_up(elements, int64_t{8} * job.size()));
    const double seconds = seconds_for(collective, tensor, backend, communicator, job);
    if (seconds < kLongEnough && elements < kMostElements) continue;
    const double rounds = collective.sums && collective.spreads ? 2 : 1;
    const double sent = rounds * static_cast<double>(tensor.bytes()) * (job.size() - 1) / job.size();
    return fmt::format("{:.3g} GB/s on {}", sent / seconds / 1e9, format_bytes(tensor.bytes()));
  }
}

}  // namespace

std::string advice_on_collectives(const Backend& backend) {
  return backend.info().kind == DeviceKind::kCuda
             ? "run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, turn the IOMMU or PCIe ACS off; between "
               "hosts, try NCCL_SOCKET_IFNAME and NCCL_IB_DISABLE=1"
             : "see that /dev/shm has room, and that the hosts can reach each other on any port";
}

std::map<std::string, int64_t> wrong_elements(Backend& backend, const Group& group) {
  std::vector<DType> dtypes = {DType::kF32, DType::kI64};
  if (backend.info().kind == DeviceKind::kCuda) dtypes.push_back(DType::kBf16);
  std::map<std::string, int64_t> wrong;
  for (const Collective& collective : kCollectives) {
    for (const DType dtype : dtypes) wrong[collective.name] += count_wrong(collective, dtype, backend, group);
  }
  return wrong;
}

Findings check_collectives(Backend& backend, Job& job) {
  std::unique_ptr<Communicator> communicator;  // outside the block, since ending it may wait for the other ranks
  try {
    communicator = job.communicator(backend, {job.size()});
    const auto wrong = wrong_elements(backend, {job.rank(), job.size(), communicator.get()});
    Findings findings;
    for (const Collective& collective : kCollectives) {
      const std::string speed = bandwidth(collective, backend, *communicator, job);
      const int64_t count = wrong.at(collective.name);
      findings.push_back(count == 0 ? Finding{collective.name, speed}
                                    : Finding::failure(collective.name, counted(count, "wrong element"),
                                                       advice_on_collectives(backend)));
    }
    return findings;
  } catch (const InputError& error) {
    job.fail(kExitFailure, error.what());
  } catch (const std::exception& error) {
    job.fail(kExitFailure, fmt::format("{}; {}", error.what(), advice_on_collectives(backend)));
  }
}

}  // namespace trainer
