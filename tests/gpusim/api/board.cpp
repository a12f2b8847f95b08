#include "api/board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/diagnostics.h"

namespace gpusim {
namespace {

constexpr size_t kSeatBytes = sizeof(Seat) * kMaxRanks;

// The file is sparse, so each mailbox can have far more room than it needs.
off_t mailbox(int rank, uint64_t call) { return static_cast<off_t>(1 + 2 * rank + call % 2) << 36; }

// Each rank holds a lock on its own byte, which the kernel drops when the process ends.
struct flock lock_of(int rank) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

void check(bool succeeded, const char* call) {
  if (!succeeded) unsupported("collectives without shared memory: ", call, ": ", std::strerror(errno));
}

template <class Bytes, class Transfer>
void transfer_all(const Transfer& transfer, int file, Bytes* data, size_t bytes, off_t at) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(file, data + done, bytes - done, at + static_cast<off_t>(done));
    check(moved > 0, "transfer");
    done += moved;
  }
}

}  // namespace

Board::Board(uint64_t id, int rank)
    : name_("/gpusim-" + hex(id)), rank_(rank), file_(shm_open(name_.c_str(), O_RDWR | O_CREAT, 0600)) {
  check(file_ >= 0, "shm_open");
  errno = posix_fallocate(file_, 0, kSeatBytes);
  check(errno == 0, "posix_fallocate");
  void* pages = mmap(nullptr, kSeatBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  check(pages != MAP_FAILED, "mmap");
  seats_ = static_cast<Seat*>(pages);
  struct flock lock = lock_of(rank);
  if (fcntl(file_, F_OFD_SETLK, &lock) != 0 || seat(rank).presence != Presence::kAbsent) {
    remove_name();
    fault("rank ", rank, " joins the communicator twice");
  }
}

Board::~Board() {
  munmap(seats_, kSeatBytes);
  close(file_);
}

void Board::remove_name() const { shm_unlink(name_.c_str()); }

bool Board::is_alive(int rank) const {
  struct flock lock = lock_of(rank);
  check(fcntl(file_, F_OFD_GETLK, &lock) == 0, "fcntl");
  return rank == rank_ || lock.l_type != F_UNLCK;
}

void Board::write(uint64_t call, const void* data, size_t bytes) const {
  transfer_all(pwrite, file_, static_cast<const char*>(data), bytes, mailbox(rank_, call));
}

void Board::read(int rank, uint64_t call, size_t offset, void* data, size_t bytes) const {
  transfer_all(pread, file_, static_cast<char*>(data), bytes, mailbox(rank, call) + static_cast<off_t>(offset));
}

}  // namespace gpusim
