// A ring within one host, through memory that all ranks map. It takes a fraction of the processor time of TCP.
#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>

#include "base/arithmetic.h"
#include "base/error.h"
#include "comm/control/channel.h"
#include "comm/launch/cores.h"
#include "comm/launch/placement.h"
#include "comm/transports.h"

namespace trainer {
namespace {

constexpr int64_t kSlots = 4;

// Filled by the rank before its owner, and emptied in the same order.
struct Inbox {
  sem_t free;
  sem_t full;
  alignas(kAlignment) std::byte slots[kSlots][kPieceBytes];
};

// One for each rank; null if the file is not open or cannot be mapped.
std::shared_ptr<Inbox[]> map_inboxes(const Descriptor& file, int ranks) {
  const size_t bytes = ranks * sizeof(Inbox);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  if (address == MAP_FAILED) return nullptr;
  return {static_cast<Inbox*>(address), [bytes](Inbox* inboxes) { munmap(inboxes, bytes); }};
}

class MemoryNeighbours final : public Neighbours {
 public:
  MemoryNeighbours(std::shared_ptr<Inbox[]> inboxes, int index, int ranks)
      : inboxes_(std::move(inboxes)), mine_(inboxes_[index]), next_(inboxes_[(index + 1) % ranks]) {}

  void pass_on(const Tensor& tensor, ByteRange out, ByteRange in, bool add) override {
    auto* bytes = static_cast<std::byte*>(tensor.address);
    const int64_t to_send = ceil_div(out.size, kPieceBytes);
    const int64_t to_receive = ceil_div(in.size, kPieceBytes);
    // No rank sends more than an inbox ahead of what it has received, so they cannot all wait for a free slot.
    for (int64_t sent = 0, received = 0; sent < to_send || received < to_receive;) {
      if (sent < to_send && (sent < received + kSlots || received == to_receive)) {
        const ByteRange piece = out.piece(sent++);
        wait_for(next_.free);
        std::memcpy(next_.slots[all_sent_++ % kSlots], bytes + piece.first, piece.size);
        sem_post(&next_.full);
      } else {
        const ByteRange piece = in.piece(received++);
        wait_for(mine_.full);
        const std::byte* slot = mine_.slots[all_received_++ % kSlots];
        add ? add_terms(tensor.dtype, bytes + piece.first, slot, piece.size)
            : void(std::memcpy(bytes + piece.first, slot, piece.size));
        sem_post(&mine_.free);
      }
    }
  }

  // Only this rank waits for these two.
  void interrupt() override {
    interrupted_ = true;
    sem_post(&next_.free);
    sem_post(&mine_.full);
  }

 private:
  // A dead or frozen neighbour is the watchdog's to find.
  void wait_for(sem_t& semaphore) const {
    while (sem_wait(&semaphore) != 0) continue;
    if (interrupted_) throw Error("interrupted");
  }

  std::shared_ptr<Inbox[]> inboxes_;
  Inbox& mine_;
  Inbox& next_;
  int64_t all_sent_ = 0;
  int64_t all_received_ = 0;
  std::atomic<bool> interrupted_ = false;
};

bool is_turned_off() {
  const char* setting = std::getenv("TRAINER_SHARED_MEMORY");
  return setting != nullptr && std::string_view(setting) == "0";
}

}  // namespace

// The memory is a file without a folder, so it ends with the ranks however they end. A group's first rank makes it, and
// the others open it through /proc, once its random name has shown that they see that rank's process there.
std::optional<Transport> connect_shared_memory(Channel& channel, const Grouping& grouping) {
  const int rank = channel.placement().rank;
  const int index = grouping.index_of(rank);
  const int ranks = grouping.size;
  Descriptor file;
  std::string name;
  if (index == 0) {
    name = "trainer-" + random_job_name();
    file = Descriptor(memfd_create(name.c_str(), MFD_CLOEXEC));
    if (ftruncate(file.number(), static_cast<off_t>(ranks * sizeof(Inbox))) != 0) file = Descriptor();
  }
  const std::string host = RankAffinity::of_this_process().host;
  const std::string offer = channel.all_gather(
      pack(name, fmt::format("/proc/{}/fd/{}", getpid(), file.number()), host))[grouping.first_with(rank)];
  if (index != 0) {
    Unpacker unpacker(offer);
    name = unpacker.text();
    const std::string path = unpacker.text();
    std::error_code absent;
    if (unpacker.text() == host && std::filesystem::read_symlink(path, absent).native().starts_with("/memfd:" + name)) {
      file = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
    }
  }

  std::shared_ptr<Inbox[]> inboxes = is_turned_off() ? nullptr : map_inboxes(file, ranks);
  if (inboxes) {
    sem_init(&inboxes[index].free, /*pshared=*/1, kSlots);
    sem_init(&inboxes[index].full, /*pshared=*/1, 0);
  }
  if (std::ranges::count(channel.all_gather(inboxes ? "mapped" : ""), "") > 0) return std::nullopt;
  return Transport{
      ring_communicator(channel, grouping, std::make_unique<MemoryNeighbours>(std::move(inboxes), index, ranks)),
      [] {}};
}

}  // namespace trainer
