// Collectives for the CPU: rings over Gloo's point-to-point transfers, run by a worker thread. Gloo's own
// reduce-scatter is bound to fixed buffers, and its all-reduce allocates scratch memory on every call.
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <map>
#include <mutex>

#include "base/error.h"
#include "comm/channel.h"
#include "comm/signals.h"
#include "comm/transports.h"

namespace trainer {
namespace {

using gloo::transport::UnboundBuffer;

// A part is summed in pieces that are still in the cache when they are added. One travels while the other is added.
constexpr int64_t kPieceBytes = 1 << 20;
constexpr int64_t kPiecesInFlight = 2;
constexpr uint64_t kGatherSlot = kPiecesInFlight;
constexpr size_t kMostViews = 4096;
// A slow peer is no failure, and the watchdog finds a dead one. Gloo has no value that means "no limit" here.
constexpr std::chrono::hours kForever{24 * 365};

// While Gloo connects, every rank sets the same number of keys, and sets its own before it asks for those of the
// others. So each `set` can be a gather, and nothing is ever waited for.
class GatheredStore final : public gloo::rendezvous::Store {
 public:
  explicit GatheredStore(Channel& channel) : channel_(channel) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    for (const std::string& entry : channel_.all_gather(pack(key, std::string_view(data.data(), data.size())))) {
      Unpacker unpacker(entry);
      std::string& value = values_[unpacker.text()];
      value = unpacker.text();
    }
  }

  std::vector<char> get(const std::string& key) override { return {values_.at(key).begin(), values_.at(key).end()}; }

  using Store::wait;
  void wait(const std::vector<std::string>& /*keys*/) override {}

 private:
  Channel& channel_;
  std::map<std::string, std::string> values_;
};

std::shared_ptr<gloo::Context> connect_all(Channel& channel) {
  const StopSignalsBlocked blocked;
  const Placement& placement = channel.placement();
  auto device = gloo::transport::tcp::CreateDevice(channel.address().c_str());
  auto context = std::make_shared<gloo::rendezvous::Context>(placement.rank, placement.world_size);
  // Later than the watchdog, which can name a frozen rank.
  context->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(2 * placement.timeout));
  const auto store = std::make_shared<GatheredStore>(channel);
#ifdef GLOO_SHARED_STORE
  context->connectFullMesh(store, device);
#else
  context->connectFullMesh(*store, device);
#endif
  return context;
}

// Of a tensor, in bytes.
struct Range {
  int64_t first;
  int64_t size;

  Range piece(int64_t index) const {
    return {first + index * kPieceBytes, std::clamp<int64_t>(size - index * kPieceBytes, 0, kPieceBytes)};
  }
};

template <class T>
void add_to(void* sums, const void* terms, int64_t bytes) {
  T* __restrict to = static_cast<T*>(sums);
  const T* __restrict from = static_cast<const T*>(terms);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) to[i] += from[i];
}

struct Collective {
  Tensor tensor;
  bool sums = false;     // first each rank gets the sum of its part
  bool gathers = false;  // then each rank's part goes to all
};

// Each rank sends to the next and receives from the one before. A part's terms are always added in the same order.
class Ring {
 public:
  explicit Ring(std::shared_ptr<gloo::Context> context)
      : context_(std::move(context)),
        rank_(context_->rank),
        size_(context_->size),
        next_((rank_ + 1) % size_),
        previous_((rank_ + size_ - 1) % size_),
        scratch_(kPiecesInFlight * kPieceBytes) {
    for (int64_t slot = 0; slot < kPiecesInFlight; ++slot) {
      inboxes_[slot] = context_->createUnboundBuffer(&scratch_[slot * kPieceBytes], kPieceBytes);
    }
  }

  void run(const Collective& collective) {
    const Tensor& tensor = collective.tensor;
    UnboundBuffer& view = view_of(tensor);
    for (int hop = 1; collective.sums && hop < size_; ++hop) {
      pass_on_sum(view, tensor.dtype, part(tensor, rank_ - hop), part(tensor, rank_ - hop - 1));
    }
    for (int hop = 0; collective.gathers && hop < size_ - 1; ++hop) {
      pass_on(view, part(tensor, rank_ - hop), part(tensor, rank_ - hop - 1));
    }
  }

  // From another thread: makes `run` throw, now and from now on.
  void interrupt() {
    const std::lock_guard lock(mutex_);
    interrupted_ = true;
    for (const auto& inbox : inboxes_) inbox->abortWaitRecv();
    for (const auto& [memory, view] : views_) {
      view->abortWaitRecv();
      view->abortWaitSend();
    }
  }

  // Keeps Gloo's own thread from touching the tensor of an interrupted collective.
  void sever() { context_->closeConnections(); }

 private:
  static void carry_on_if(bool condition) {
    if (!condition) throw Error("interrupted");
  }

  // Every step uses the same tensors, so Gloo's descriptions of them are kept.
  UnboundBuffer& view_of(const Tensor& tensor) {
    const std::lock_guard lock(mutex_);
    carry_on_if(!interrupted_);
    if (views_.size() > kMostViews) views_.clear();
    std::unique_ptr<UnboundBuffer>& view = views_[{tensor.address, tensor.bytes()}];
    if (!view) view = context_->createUnboundBuffer(tensor.address, tensor.bytes());
    return *view;
  }

  Range part(const Tensor& tensor, int owner) const {
    owner = (owner + size_) % size_;
    const int64_t first = tensor.size() * owner / size_;
    const int64_t end = tensor.size() * (owner + 1) / size_;
    return {first * size_of(tensor.dtype), (end - first) * size_of(tensor.dtype)};
  }

  void pass_on(UnboundBuffer& view, Range out, Range in) const {
    if (in.size > 0) view.recv(previous_, kGatherSlot, in.first, in.size);
    if (out.size > 0) view.send(next_, kGatherSlot, out.first, out.size);
    if (in.size > 0) carry_on_if(view.waitRecv(kForever));
    if (out.size > 0) carry_on_if(view.waitSend(kForever));
  }

  void pass_on_sum(UnboundBuffer& view, DType dtype, Range out, Range in) {
    // Integers are added without sign, so that a sum may wrap.
    const auto add = dtype == DType::kF32 ? add_to<float> : add_to<uint64_t>;
    const auto start = [&](int64_t index, int64_t slot) {
      if (const Range piece = in.piece(index); piece.size > 0) inboxes_[slot]->recv(previous_, slot, 0, piece.size);
      if (const Range piece = out.piece(index); piece.size > 0) view.send(next_, slot, piece.first, piece.size);
    };
    for (int64_t slot = 0; slot < kPiecesInFlight; ++slot) start(slot, slot);
    for (int64_t index = 0; index * kPieceBytes < std::max(in.size, out.size); ++index) {
      const int64_t slot = index % kPiecesInFlight;
      if (const Range piece = in.piece(index); piece.size > 0) {
        carry_on_if(inboxes_[slot]->waitRecv(kForever));
        add(static_cast<std::byte*>(view.ptr) + piece.first, inboxes_[slot]->ptr, piece.size);
      }
      if (out.piece(index).size > 0) carry_on_if(view.waitSend(kForever));
      start(index + kPiecesInFlight, slot);
    }
  }

  std::shared_ptr<gloo::Context> context_;
  int rank_;
  int size_;
  int next_;
  int previous_;
  std::vector<std::byte> scratch_;
  std::array<std::unique_ptr<UnboundBuffer>, kPiecesInFlight> inboxes_;

  std::mutex mutex_;
  std::map<std::pair<void*, int64_t>, std::unique_ptr<UnboundBuffer>> views_;
  bool interrupted_ = false;
};

class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(Channel& channel, std::shared_ptr<gloo::Context> context)
      : channel_(channel),
        ring_(std::move(context)),
        worker_(start_background_thread([this](const std::stop_token& stop) { work(stop); })) {}

  // When an exception is on its way to ending the job, the other ranks may never join what is queued.
  ~GlooCommunicator() override {
    if (std::uncaught_exceptions() == 0) join();
    worker_.request_stop();
    ring_.interrupt();
    worker_.join();
    if (unfinished_ > 0) ring_.sever();
  }

  void all_reduce(const Tensor& tensor) override {
    require_summable(tensor);
    enqueue({tensor, /*sums=*/true, /*gathers=*/true});
  }

  void reduce_scatter(const Tensor& tensor) override {
    require_summable(tensor);
    require_equal_parts(tensor, channel_.placement().world_size);
    enqueue({tensor, /*sums=*/true, /*gathers=*/false});
  }

  void all_gather(const Tensor& tensor) override {
    require_equal_parts(tensor, channel_.placement().world_size);
    enqueue({tensor, /*sums=*/false, /*gathers=*/true});
  }

  void join() override {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  // The CPU back end has done its work when its calls return, so a collective can start at once.
  void enqueue(const Collective& collective) {
    if (collective.tensor.size() == 0) return;
    const std::lock_guard lock(mutex_);
    queue_.push_back(collective);
    ++unfinished_;
    queued_.notify_one();
  }

  void work(const std::stop_token& stop) {
    std::vector<Collective> batch;
    std::unique_lock lock(mutex_);
    while (queued_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      batch.swap(queue_);
      lock.unlock();
      try {
        for (const Collective& collective : batch) ring_.run(collective);
      } catch (const std::exception& error) {
        if (stop.stop_requested()) return;
        channel_.fail(Blame::kSymptom, kExitFailure, fmt::format("a collective failed in Gloo: {}", error.what()));
      }
      lock.lock();
      unfinished_ -= batch.size();
      batch.clear();
      if (unfinished_ == 0) idle_.notify_one();
    }
  }

  Channel& channel_;
  Ring ring_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::condition_variable idle_;
  std::vector<Collective> queue_;
  size_t unfinished_ = 0;
  std::jthread worker_;
};

}  // namespace

Transport connect_gloo(Channel& channel) {
  std::shared_ptr<gloo::Context> context = connect_all(channel);
  return {std::make_unique<GlooCommunicator>(channel, context), [context]() mutable { context.reset(); }};
}

}  // namespace trainer
