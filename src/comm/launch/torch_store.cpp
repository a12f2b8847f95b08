// A client of PyTorch's TCP store (2.2 and later), which torchrun's agent serves on MASTER_PORT.
//
// The store and its keys outlive a restart of the ranks, and no variable tells the attempts apart on all nodes, so a
// fixed key could hold the address of a rank 0 that is dead. Instead each rank draws a ticket from a counter and waits
// for the key of that ticket, which no earlier attempt can have written. Rank 0 answers every ticket that it sees.
#include "base/error.h"
#include "comm/control/wire.h"
#include "comm/launch/launcher_store.h"

namespace trainer {
namespace {

enum class Request : uint8_t { kValidate = 0, kSet = 1, kGet = 3, kAdd = 4, kWait = 6 };

constexpr uint32_t kValidationNumber = 0x3C85F7CE;
constexpr uint64_t kLongestValue = 4096;
constexpr std::string_view kCounterKey = "/trainer/tickets";

std::string key_of(int64_t ticket) { return fmt::format("/trainer/answer/{}", ticket); }

class TorchStore final : public LauncherStore {
 public:
  TorchStore(Descriptor socket, Seconds timeout) : socket_(std::move(socket)), timeout_(timeout) {
    send(pack(Request::kValidate, kValidationNumber));
  }

  void publish(const std::string& text) override {
    for (const int64_t drawn = add_to_counter(0); answered_ < drawn;) {
      send(pack(Request::kSet, key_of(++answered_), text));
    }
  }

  std::optional<std::string> look_up(Deadline deadline) override {
    const std::string key = key_of(add_to_counter(1));
    send(pack(Request::kWait, uint64_t{1}, key));
    if (!wait_for({socket_.number(), POLLIN, 0}, deadline)) return std::nullopt;
    receive_number<uint8_t>();
    send(pack(Request::kGet, key));
    const auto size = receive_number<uint64_t>();
    if (size > kLongestValue) throw no_answer();
    return receive(size);
  }

 private:
  static Error no_answer() { return Error("torchrun's store at MASTER_ADDR and MASTER_PORT does not answer properly"); }

  int64_t add_to_counter(int64_t amount) {
    send(pack(Request::kAdd, kCounterKey, amount));
    return receive_number<int64_t>();
  }

  // Calls `move` with the count so far, whenever the socket is ready, until `size` bytes have been moved.
  template <class Move>
  void transfer(size_t size, short readiness, Move move) {
    const Deadline deadline = deadline_in(timeout_);
    for (size_t done = 0; done < size;) {
      const std::optional<size_t> count =
          wait_for({socket_.number(), readiness, 0}, deadline) ? move(done) : std::nullopt;
      if (!count) throw no_answer();
      done += *count;
    }
  }

  void send(std::string_view bytes) {
    transfer(bytes.size(), POLLOUT, [&](size_t done) { return send_some(socket_, bytes.substr(done)); });
  }

  std::string receive(size_t size) {
    std::string bytes(size, '\0');
    transfer(size, POLLIN, [&](size_t done) { return receive_some(socket_, std::span(bytes).subspan(done)); });
    return bytes;
  }

  template <class T>
  T receive_number() {
    return Unpacker(receive(sizeof(T))).number<T>();
  }

  Descriptor socket_;
  Seconds timeout_;
  int64_t answered_ = 0;
};

}  // namespace

std::unique_ptr<LauncherStore> open_torch_store(Descriptor socket, Seconds timeout) {
  return std::make_unique<TorchStore>(std::move(socket), timeout);
}

}  // namespace trainer
