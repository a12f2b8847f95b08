// NCCL between real processes, with peers that fail.
#include <nccl.h>
#include <sys/mman.h>

#include <atomic>
#include <thread>

#include "harness.h"

using gpusim::DeviceArray;

namespace {

void settle(ncclResult_t state, ncclComm_t comm) {
  while (state == ncclInProgress) OK(ncclCommGetAsyncError(comm, &state));
  OK(state);
}

// The ranks share nothing but the id. A rank that waits for a failed one ends when its alarm rings.
void on_ranks(int size, const std::function<void(int, ncclComm_t)>& body, bool blocking = true) {
  void* page = mmap(nullptr, sizeof(ncclUniqueId), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(page != MAP_FAILED);
  auto* id = static_cast<ncclUniqueId*>(page);
  EXPECT(gpusim::succeeds(gpusim::start_process([&] { OK(ncclGetUniqueId(id)); })));
  std::vector<pid_t> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = gpusim::start_process([&] {
      OK(cudaSetDevice(rank));
      ncclComm_t comm = nullptr;
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = blocking;
      const ncclResult_t state = ncclCommInitRankConfig(&comm, size, *id, rank, &config);
      settle(state, comm);
      body(rank, comm);
    });
  }
  int failures = 0;
  for (const pid_t rank : ranks) failures += !gpusim::succeeds(rank);
  EXPECT(failures == 0);
}

}  // namespace

TEST(every_collective_on_four_ranks) {
  on_ranks(4, [](int rank, ncclComm_t comm) {
    const DeviceArray<int64_t> values(std::vector<int64_t>{rank, 10L * rank, -rank, 1L << 60}), part(1), whole(4);
    const DeviceArray<uint8_t> byte(1, 50 + rank), largest(1, 0);
    OK(ncclGroupStart());
    OK(ncclReduceScatter(values.data(), part.data(), 1, ncclInt64, ncclSum, comm, nullptr));
    OK(ncclReduce(byte.data(), largest.data(), 1, ncclUint8, ncclMax, 2, comm, nullptr));
    OK(ncclGroupEnd());
    OK(ncclAllGather(part.data(), whole.data(), 1, ncclInt64, comm, nullptr));
    OK(ncclAllReduce(values.data(), values.data(), 4, ncclInt64, ncclSum, comm, nullptr));
    OK(ncclBroadcast(byte.data(), byte.data(), 1, ncclUint8, 1, comm, nullptr));
    EXPECT(whole.holds({6, 60, -6, 1L << 62}) && values.read() == whole.read());
    EXPECT(byte.holds({51}) && largest.holds_only(rank == 2 ? 53 : 0));
    OK(ncclCommDestroy(comm));
  });
}

TEST(bf16_sum_rounds_at_every_addition) {
  on_ranks(3, [](int rank, ncclComm_t comm) {
    constexpr uint16_t kOne = 0x3f80, kTwoFiftySix = 0x4380;
    const DeviceArray<uint16_t> value(1, rank == 0 ? kTwoFiftySix : kOne);
    OK(ncclAllReduce(value.data(), value.data(), 1, ncclBfloat16, ncclSum, comm, nullptr));
    EXPECT(value.holds({kTwoFiftySix}));
  });
}

FAULT(non_blocking_call_is_not_polled, "previous call on this non-blocking communicator") {
  const auto body = [bug](int rank, ncclComm_t comm) {
    ncclComm_t pair = nullptr;
    settle(ncclCommSplit(comm, rank % 2, 0, &pair, nullptr), comm);
    const DeviceArray<double> value(1, rank);
    for (int round = 0; round < 2; ++round) {
      const ncclResult_t state = ncclAllReduce(value.data(), value.data(), 1, ncclFloat64, ncclSum, pair, nullptr);
      EXPECT(state == ncclInProgress);
      if (!bug) settle(state, pair);
    }
    EXPECT(value.holds({rank % 2 ? 8.0 : 4.0}));
  };
  on_ranks(4, body, false);
}

TEST(watchdog_aborts_a_collective_with_a_dead_peer) {
  on_ranks(2, [](int rank, ncclComm_t comm) {
    if (rank == 1) _exit(0);
    const DeviceArray<float> value(1, 1);
    OK(ncclAllReduce(value.data(), value.data(), 1, ncclFloat32, ncclSum, comm, nullptr));
    std::atomic<bool> aborted = false;
    const std::jthread watchdog([&] {
      for (int poll = 0; poll < 50; ++poll) EXPECT(cudaStreamQuery(nullptr) == cudaErrorNotReady);
      aborted = true;
      OK(ncclCommAbort(comm));
    });
    OK(cudaStreamSynchronize(nullptr));
    EXPECT(aborted);
  });
}

TEST(aborted_peer_raises_an_asynchronous_error) {
  on_ranks(2, [](int rank, ncclComm_t comm) {
    const DeviceArray<float> value(1, 1);
    if (rank == 0) {
      OK(ncclAllReduce(value.data(), value.data(), 1, ncclFloat32, ncclSum, comm, nullptr));
      ncclResult_t state = ncclSuccess;
      while (state == ncclSuccess && cudaStreamQuery(nullptr) == cudaErrorNotReady)
        OK(ncclCommGetAsyncError(comm, &state));
      EXPECT(state == ncclRemoteError);
    }
    OK(ncclCommAbort(comm));
  });
}

FAULT(destroy_without_the_peer, "rank 1 ended without destroying") {
  on_ranks(2, [bug](int rank, ncclComm_t comm) {
    if (!bug || rank == 0) OK(ncclCommDestroy(comm));
  });
}

FAULT(two_communicators_on_unordered_streams, "after one on another communicator") {
  on_ranks(2, [bug](int, ncclComm_t comm) {
    ncclComm_t second = nullptr;
    OK(ncclCommSplit(comm, 0, 0, &second, nullptr));
    const DeviceArray<float> values(2, 1);
    OK(ncclAllReduce(values.data(), values.data(), 1, ncclFloat32, ncclSum, comm, nullptr));
    OK(ncclAllReduce(values.data() + 1, values.data() + 1, 1, ncclFloat32, ncclSum, second,
                     bug ? gpusim::new_stream() : nullptr));
    EXPECT(values.holds_only(2));
  });
}

FAULT(all_gather_from_the_wrong_slot, "not in the way that makes the call in place") {
  on_ranks(2, [bug](int rank, ncclComm_t comm) {
    const DeviceArray<int> values(2, rank);
    OK(ncclAllGather(values.data() + (bug ? 1 - rank : rank), values.data(), 1, ncclInt32, comm, nullptr));
    EXPECT(values.holds({0, 1}));
  });
}
