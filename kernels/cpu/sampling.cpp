// Drawing tokens. One thread takes a whole row, and goes over it a few times rather than sort it.
#include "kernels/cpu/sampling.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

// The ticket that lies `fraction` / 2^64 of the way through so many.
uint64_t ticket_at(uint64_t fraction, uint64_t tickets) {
  return static_cast<uint64_t>(static_cast<__uint128_t>(fraction) * tickets >> 64);
}

class Lottery {
 public:
  Lottery(const float* logits, int64_t vocab, float temperature)
      : logits_(logits), vocab_(vocab), peak_(max_of(logits, vocab)), rate_(kLog2E / temperature) {}

  int64_t likeliest() const { return (std::find(logits_, logits_ + vocab_, peak_) - logits_) % vocab_; }

  void keep_top_k(int64_t k) {
    floor_ = logit_at(k - 1, [&](const auto& count) {
      for (int64_t id = 0; id < vocab_; ++id) count(id, 1);
    });
  }

  void keep_top_p(float p) {
    const uint64_t last = ticket_at(static_cast<uint64_t>(p * 0x1p64F), total() - 1);
    floor_ = logit_at(last, [&](const auto& count) HWY_ATTR { for_tickets(count); });
  }

  int64_t draw(uint64_t noise) const {
    const uint64_t drawn = ticket_at(noise, total());
    uint64_t so_far = 0;
    int64_t passed = 0;
    for_tickets([&](int64_t, uint64_t tickets) {
      so_far += tickets;
      passed += so_far <= drawn ? 1 : 0;
    });
    return passed % vocab_;  // all are passed if there are no tickets
  }

 private:
  // Calls visit(id, its tickets) for each id in order.
  template <class Visit>
  void for_tickets(const Visit& visit) const {
    std::array<float, 256> tickets;
    for (int64_t first = 0; first < vocab_; first += std::ssize(tickets)) {
      const int64_t count = std::min(std::ssize(tickets), vocab_ - first);
      for_vectors(count, [&](auto at) HWY_ATTR {
        const Floats logit = at.get(logits_ + first);
        // Apart, because the peak or the rate may be infinite.
        const Floats depth = IfThenZeroElse(logit == splat(peak_), (logit - splat(peak_)) * splat(rate_));
        const auto is_kept = And(logit >= splat(floor_), depth <= splat(0));
        at.set(tickets.data(), IfThenElseZero(is_kept, power_of_two(depth) * splat(DrawTokens::kMostTickets)));
      });
      for (int64_t i = 0; i < count; ++i) visit(first + i, static_cast<int64_t>(tickets[i]));
    }
  }

  uint64_t total() const {
    uint64_t sum = 0;
    for_tickets([&](int64_t, uint64_t tickets) { sum += tickets; });
    return sum;
  }

  // If each token had the amount that `for_amounts` gives it, and they stood from the largest logit down: the logit of
  // the one that has unit number `goal`.
  template <class ForAmounts>
  float logit_at(uint64_t goal, const ForAmounts& for_amounts) const {
    uint32_t known = 0;  // the bytes of its rank that have been found
    for (int shift = 24; shift >= 0; shift -= 8) {
      std::array<uint64_t, 256> amounts{};
      for_amounts([&](int64_t id, uint64_t amount) {
        const uint32_t leading = DrawTokens::rank_of(std::bit_cast<uint32_t>(logits_[id])) >> shift;
        if (leading >> 8 == known) amounts[leading & 255] += amount;
      });
      uint32_t byte = 255;
      for (; byte > 0 && goal >= amounts[byte]; --byte) goal -= amounts[byte];
      known = known << 8 | byte;
    }
    return std::bit_cast<float>(DrawTokens::bits_of(known));
  }

  const float* logits_;
  int64_t vocab_;
  float peak_;
  float rate_;
  float floor_ = -kInfinity;  // the least logit that is kept
};

int64_t draw_token(const DrawTokens& op, int64_t row) {
  const auto& [temperature, top_k, top_p] = op.sampling;
  Lottery lottery(row_of(op.logits, row), op.vocab, temperature);
  if (temperature == 0) return lottery.likeliest();
  if (top_k > 0 && top_k < op.vocab) lottery.keep_top_k(top_k);
  if (top_p < 1) lottery.keep_top_p(top_p);
  const uint64_t key = op.row_keys ? op.row_keys.data<int64_t>()[row] : op.key;
  return lottery.draw(random_bits(key, op.places.data<int32_t>()[row]));
}

void draw_tokens(const Team& team, const DrawTokens& op) {
  team.for_rows(op.logits.rows, op.vocab,
                [&](int64_t row) HWY_ATTR { op.ids.data<int32_t>()[row] = static_cast<int32_t>(draw_token(op, row)); });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

TRAINER_DISPATCH(draw_tokens, DrawTokens)

}  // namespace trainer::cpu
#endif
