// Sums over lanes, warps and blocks, each in an order that the launch's shape alone decides.
#pragma once

#include "kernels/cuda/pack.cuh"
#include "kernels/exact_sum.h"

namespace trainer::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

struct Sum {
  DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Over each run of `lanes` lanes, a power of two. The whole warp must call, and every lane gets its run's result.
template <class Combine>
DEVICE float across_lanes(float value, Combine combine, int lanes = kWarp) {
  UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// A team is the threads of a block that have the same y: one or more whole warps. The whole block must call `reduce`,
// always on the same object, and every thread gets its team's result.
class Team {
 public:
  template <int N, class Combine>
  DEVICE Floats<N> reduce(Floats<N> values, Combine combine) {
    static_assert(N <= kMostValues);
    UNROLL for (int i = 0; i < N; ++i) values[i] = across_lanes(values[i], combine);
    const int warps = blockDim.x / kWarp;
    if (warps == 1) return values;

    Slot* slots = next_slots() + threadIdx.y * warps;
    if (threadIdx.x % kWarp == 0) {
      UNROLL for (int i = 0; i < N; ++i) slots[threadIdx.x / kWarp][i] = values[i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; ++i) values[i] = slots[0][i];
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) {
      UNROLL for (int i = 0; i < N; ++i) values[i] = combine(values[i], slots[warp][i]);
    }
    return values;
  }

  DEVICE float sum(float value) { return reduce<1>({value}, Sum{})[0]; }
  DEVICE float max(float value) { return reduce<1>({value}, Max{})[0]; }

 private:
  static constexpr int kMostValues = 2;
  using Slot = Floats<kMostValues>;

  // With two sets in turn, one call's barrier also protects the set that the call before it used.
  DEVICE Slot* next_slots() {
    __shared__ Slot slots[2][kWarp];
    turn_ ^= 1;
    return slots[turn_];
  }

  int turn_ = 0;
};

DEVICE void add_exactly(int64_t* slots, float value) {
  const exact_sum::Term term = exact_sum::term_of(value);
  atomicAdd(reinterpret_cast<unsigned long long*>(slots + term.slot), static_cast<unsigned long long>(term.amount));
}

// True in the last of `blocks` blocks to call, which then sees all that the others wrote. The ticket wraps to zero.
DEVICE bool arrives_last(uint32_t* ticket, int blocks) {
  __syncthreads();
  bool last = false;
  if (thread_in_block() == 0) {
    __threadfence();
    last = atomicInc(ticket, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

// Vectors of `length` floats, one from each of `count` blocks, that are to be added up within the launch.
// `scratch` needs a vector and a ticket for each block.
struct BlockSum {
  Scratch scratch;
  int index;  // this block's, below `count`
  int count;
  int length;  // a multiple of 4
  bool accumulate;

  // `share(i)` is this block's elements i to i + 3, and `destination(i)` where their totals go, or null for nowhere.
  //
  // The vectors are the leaves of a fixed tree. Whichever block finishes a node's last child adds up that node, so
  // timing picks who adds but never in what order, no block waits, and none has more than a few vectors to read.
  template <class Share, class Destination>
  DEVICE void add_up(Share share, Destination destination) const {
    const auto pass_on = [&](int slot, bool is_total, auto sum_at) {
      for (int i = 4 * thread_in_block(); i < length; i += 4 * blockDim.x * blockDim.y) {
        float* total = destination(i);
        if (total == nullptr) continue;
        Floats<4> sum = sum_at(i);
        if (is_total && accumulate) sum += load(total);
        store(is_total ? total : vector(slot) + i, sum);
      }
    };
    pass_on(index, count == 1, share);

    // A node's sum replaces that of its first child, so at each level the vectors lie `spacing` slots apart.
    uint32_t* tickets = scratch.tickets;
    for (int node = index, nodes = count, spacing = 1; nodes > 1; spacing *= kFanIn) {
      node /= kFanIn;
      const int children = min(kFanIn, nodes - node * kFanIn);
      if (!arrives_last(tickets + node, children)) return;
      nodes = (nodes + kFanIn - 1) / kFanIn;
      tickets += nodes;
      const int first = node * kFanIn * spacing;
      pass_on(first, nodes == 1, [&](int i) {
        Floats<4> sum{};
#pragma unroll 4
        for (int child = 0; child < children; ++child) {
          // From the L2 cache: a multiprocessor's own cache does not see the others' writes.
          const float4 part = __ldcg(reinterpret_cast<const float4*>(vector(first + child * spacing) + i));
          sum += Floats<4>{part.x, part.y, part.z, part.w};
        }
        return sum;
      });
    }
  }

 private:
  static constexpr int kFanIn = 20;

  DEVICE float* vector(int slot) const { return scratch.floats + static_cast<int64_t>(slot) * length; }
};

// The part of `scratch` from vector and ticket number `slot` on.
DEVICE Scratch from_slot(const Scratch& scratch, int64_t slot, int length) {
  return {scratch.floats + slot * length, scratch.tickets + slot};
}

}  // namespace trainer::cuda
