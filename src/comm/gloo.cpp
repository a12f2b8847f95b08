// A ring across hosts, over Gloo's point-to-point transfers. Gloo's own reduce-scatter is bound to fixed buffers, and
// its all-reduce allocates scratch memory on every call.
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/process/signals.h"
#include "comm/control/channel.h"
#include "comm/transports.h"

namespace trainer {
namespace {

using gloo::transport::UnboundBuffer;

constexpr int64_t kPiecesInFlight = 2;  // one travels while the other is added
constexpr uint64_t kGatherSlot = kPiecesInFlight;
constexpr size_t kMostViews = 4096;
// A slow peer is no failure, and the watchdog finds a dead one. Gloo has no value that means "no limit" here.
constexpr std::chrono::hours kForever{24 * 365};

// While Gloo connects, every rank sets the same number of keys, and sets its own before it asks for those of the
// others. So each `set` can be a gather, and nothing is ever waited for.
class GatheredStore final : public gloo::rendezvous::Store {
 public:
  GatheredStore(Channel& channel, const Grouping& grouping) : channel_(channel), grouping_(grouping) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    const std::vector<std::string> entries = channel_.all_gather(pack(key, std::string_view(data.data(), data.size())));
    for (int member = 0; member < grouping_.size; ++member) {
      Unpacker unpacker(entries[grouping_.first_with(channel_.placement().rank) + member * grouping_.stride]);
      std::string& value = values_[unpacker.text()];
      value = unpacker.text();
    }
  }

  std::vector<char> get(const std::string& key) override { return {values_.at(key).begin(), values_.at(key).end()}; }

  using Store::wait;
  void wait(const std::vector<std::string>& /*keys*/) override {}

 private:
  Channel& channel_;
  Grouping grouping_;
  std::map<std::string, std::string> values_;
};

std::shared_ptr<gloo::Context> connect_all(Channel& channel, const Grouping& grouping) {
  const StopSignalsBlocked blocked;
  const Placement& placement = channel.placement();
  auto device = gloo::transport::tcp::CreateDevice(channel.address().c_str());
  auto context = std::make_shared<gloo::rendezvous::Context>(grouping.index_of(placement.rank), grouping.size);
  // Later than the watchdog, which can name a frozen rank.
  context->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(2 * placement.timeout));
  const auto store = std::make_shared<GatheredStore>(channel, grouping);
#ifdef GLOO_SHARED_STORE
  context->connectFullMesh(store, device);
#else
  context->connectFullMesh(*store, device);
#endif
  return context;
}

class GlooNeighbours final : public Neighbours {
 public:
  explicit GlooNeighbours(std::shared_ptr<gloo::Context> context)
      : context_(std::move(context)),
        next_((context_->rank + 1) % context_->size),
        previous_((context_->rank + context_->size - 1) % context_->size),
        scratch_(kPiecesInFlight * kPieceBytes) {
    for (int64_t slot = 0; slot < kPiecesInFlight; ++slot) {
      inboxes_[slot] = context_->createUnboundBuffer(&scratch_[slot * kPieceBytes], kPieceBytes);
    }
  }

  void pass_on(const Tensor& tensor, ByteRange out, ByteRange in, bool add) override {
    add ? pass_on_sum(view_of(tensor), tensor.dtype, out, in) : pass_on_copy(view_of(tensor), out, in);
  }

  void interrupt() override {
    const std::lock_guard lock(mutex_);
    interrupted_ = true;
    for (const auto& inbox : inboxes_) inbox->abortWaitRecv();
    for (const auto& [memory, view] : views_) {
      view->abortWaitRecv();
      view->abortWaitSend();
    }
  }

  // Keeps Gloo's own thread from touching the tensor of an interrupted collective.
  void sever() override { context_->closeConnections(); }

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

  void pass_on_copy(UnboundBuffer& view, ByteRange out, ByteRange in) const {
    if (in.size > 0) view.recv(previous_, kGatherSlot, in.first, in.size);
    if (out.size > 0) view.send(next_, kGatherSlot, out.first, out.size);
    if (in.size > 0) carry_on_if(view.waitRecv(kForever));
    if (out.size > 0) carry_on_if(view.waitSend(kForever));
  }

  void pass_on_sum(UnboundBuffer& view, DType dtype, ByteRange out, ByteRange in) {
    const auto start = [&](int64_t index, int64_t slot) {
      if (const ByteRange piece = in.piece(index); piece.size > 0) inboxes_[slot]->recv(previous_, slot, 0, piece.size);
      if (const ByteRange piece = out.piece(index); piece.size > 0) view.send(next_, slot, piece.first, piece.size);
    };
    for (int64_t slot = 0; slot < kPiecesInFlight; ++slot) start(slot, slot);
    for (int64_t index = 0; index * kPieceBytes < std::max(in.size, out.size); ++index) {
      const int64_t slot = index % kPiecesInFlight;
      if (const ByteRange piece = in.piece(index); piece.size > 0) {
        carry_on_if(inboxes_[slot]->waitRecv(kForever));
        add_terms(dtype, static_cast<std::byte*>(view.ptr) + piece.first, inboxes_[slot]->ptr, piece.size);
      }
      if (out.piece(index).size > 0) carry_on_if(view.waitSend(kForever));
      start(index + kPiecesInFlight, slot);
    }
  }

  std::shared_ptr<gloo::Context> context_;
  int next_;
  int previous_;
  std::vector<std::byte> scratch_;
  std::array<std::unique_ptr<UnboundBuffer>, kPiecesInFlight> inboxes_;

  std::mutex mutex_;
  std::map<std::pair<void*, int64_t>, std::unique_ptr<UnboundBuffer>> views_;
  bool interrupted_ = false;
};

}  // namespace

Transport connect_gloo(Channel& channel, const Grouping& grouping) {
  std::shared_ptr<gloo::Context> context = connect_all(channel, grouping);
  return {ring_communicator(channel, grouping, std::make_unique<GlooNeighbours>(context)),
          [context]() mutable { context.reset(); }};
}

}  // namespace trainer
