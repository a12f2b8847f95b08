// Attention over the key-value cache.
//
// With one query a row, attention is bound by reading the cache. So a block reads a head's keys and values once for all
// the query heads that share them, up to the eight that its registers hold, and where there are too few rows to fill
// the GPU, the positions are split over several blocks. Scores are scaled to base 2.
#include <math_constants.h>

#include <algorithm>
#include <cfloat>

#include "kernels/cuda/decoding/launchers.h"
#include "kernels/cuda/reduce.cuh"

namespace trainer::cuda {
namespace {

constexpr int kThreads = 128;

// A part is one head's attention to some of the positions, as floats: the weighted sum of their values, then their
// largest score and the sum of their weights, then padding to a whole pack.
constexpr int part_floats(int size) { return size + 4; }

// One element of a part. Without positions, `largest` is finite all the same, so that no difference is NaN.
struct PartElement {
  float value = 0;
  float largest = -FLT_MAX;
  float weight = 0;

  // Element i of the union of neighbouring parts.
  static DEVICE PartElement merged(const float* parts, int count, int size, int i) {
    PartElement all;
#pragma unroll 4
    for (int p = 0; p < count; ++p) all.largest = fmaxf(all.largest, parts[p * part_floats(size) + size]);
#pragma unroll 4
    for (int p = 0; p < count; ++p) {
      const float* part = parts + p * part_floats(size);
      const float shrink = power_of_two(part[size] - all.largest);
      all.value += shrink * part[i];
      all.weight += shrink * part[size + 1];
    }
    return all;
  }

  DEVICE void finish(const CachedAttention& op, int token, int head, int i) const {
    store_one(op.out.address, op.out.dtype, token * op.out.cols + head * op.heads.size + i, __fdividef(value, weight));
  }
};

// A squad is the lanes that hold one position, a slice each. Their number is a power of two, so some may be idle.
struct Division {
  int squad_lanes;
  int span;      // the positions of a block
  float* parts;  // [tokens, query heads, blocks along the positions]; null if there is one such block
};

// A lane's part of a vector: one pack, or more where a warp could not hold a head otherwise.
template <class T, int kPacks>
struct Slice {
  static constexpr int kSize = kPacks * kPackSize<T>;

  Pack<T> packs[kPacks];

  static DEVICE Slice at(const T* first) {
    Slice slice;
    UNROLL for (int p = 0; p < kPacks; ++p) slice.packs[p] = load(first + p * kPackSize<T>);
    return slice;
  }

  DEVICE float operator[](int i) const { return packs[i / kPackSize<T>][i % kPackSize<T>]; }
};

// A lane's share of a squad's running softmax, for kHeads query heads.
template <class Own, int kHeads>
struct Sweep {
  static constexpr int kSize = Own::kSize;

  Floats<kSize> queries[kHeads] = {};
  Floats<kSize> sums[kHeads] = {};
  Floats<kHeads> largest = Floats<kHeads>::from([](int) { return -FLT_MAX; });
  Floats<kHeads> weights = {};

  // Takes in the first `count` of a batch of positions. The whole warp must call.
  DEVICE void add(const Own (&keys)[kBatch], const Own (&values)[kBatch], int count, int squad_lanes, float cap) {
    Floats<kBatch> scores[kHeads] = {};
    const auto for_scores = [&](auto visit) {
      UNROLL for (int h = 0; h < kHeads; ++h) { UNROLL for (int b = 0; b < kBatch; ++b) visit(scores[h][b], h, b); }
    };
    for_scores([&](float& score, int h, int b) {
      UNROLL for (int i = 0; i < kSize; ++i) score += queries[h][i] * keys[b][i];
    });
#pragma unroll 1
    for (int distance = squad_lanes / 2; distance > 0; distance /= 2) {
      for_scores([&](float& score, int, int) { score += __shfl_xor_sync(kAllLanes, score, distance); });
    }
    if (cap > 0) for_scores([&](float& score, int, int) { score = cap * tanhf(__fdividef(score, cap)); });

    Floats<kHeads> raised = largest;
    for_scores([&](float& score, int h, int b) {
      if (b >= count) score = -CUDART_INF_F;
      raised[h] = fmaxf(raised[h], score);
    });
    UNROLL for (int h = 0; h < kHeads; ++h) {
      const float shrink = power_of_two(largest[h] - raised[h]);
      weights[h] *= shrink;
      UNROLL for (int i = 0; i < kSize; ++i) sums[h][i] *= shrink;
    }
    largest = raised;
    for_scores([&](float score, int h, int b) {
      const float weight = power_of_two(score - largest[h]);
      weights[h] += weight;
      UNROLL for (int i = 0; i < kSize; ++i) sums[h][i] += weight * values[b][i];
    });
  }
};

// The grid is tokens by sets of up to kHeads query heads by spans of positions.
template <class T, int kHeads, int kPacks>
__global__ void __launch_bounds__(kThreads) cached_attention_kernel(const CachedAttention op, const Division division) {
  await_earlier_kernels();
  using Own = Slice<T, kPacks>;
  constexpr int kSize = Own::kSize;
  const int token = blockIdx.x;
  const int size = op.heads.size;
  const int group = static_cast<int>(op.heads.query) / static_cast<int>(op.heads.key_value);
  const int sets = (group + kHeads - 1) / kHeads;
  const int cached_head = blockIdx.y / sets;
  const int first_head = cached_head * group + blockIdx.y % sets * kHeads;
  const int heads = min(kHeads, (cached_head + 1) * group - first_head);
  const int squads = kThreads / division.squad_lanes;
  const int squad = threadIdx.x / division.squad_lanes;
  const int column = threadIdx.x % division.squad_lanes * kSize;
  const bool is_idle = column >= size;

  Sweep<Own, kHeads> sweep;
  UNROLL for (int h = 0; h < kHeads; ++h) {
    if (is_idle || h >= heads) continue;
    const Own query = Own::at(element<T>(op.qkv, token, (first_head + h) * size + column));
    sweep.queries[h] = Floats<kSize>::from([&](int i) { return query[i] * (op.scale * kLog2E); });
  }

  const int64_t offset = op.cache.offset(op.heads, int_at(op.slots, token), cached_head) + column;
  // A full ring is read as it lies: attention does not care for the order.
  const int length = min(int_at(op.positions, token) + 1, static_cast<int>(op.cache.context));
  const int end = min(length, static_cast<int>(blockIdx.z + 1) * division.span);
#pragma unroll 1
  for (int step = blockIdx.z * division.span; step < end; step += squads * kBatch) {
    const int first = step + squad * kBatch;
    Own keys[kBatch] = {};
    Own values[kBatch] = {};
    UNROLL for (int b = 0; b < kBatch; ++b) {
      if (is_idle || first + b >= end) continue;
      keys[b] = Own::at(element<T>(op.cache.keys, offset + int64_t{first + b} * size));
      values[b] = Own::at(element<T>(op.cache.values, offset + int64_t{first + b} * size));
    }
    sweep.add(keys, values, end - first, division.squad_lanes, op.soft_cap * kLog2E);
  }

  float* squad_parts = dynamic_shared<float>();  // [kHeads, squads]
  UNROLL for (int h = 0; h < kHeads; ++h) {
    if (is_idle) continue;
    float* part = squad_parts + (h * squads + squad) * part_floats(size);
    UNROLL for (int first = 0; first < kSize; first += 4) {
      store(part + column + first, Floats<4>::from([&](int i) { return sweep.sums[h][first + i]; }));
    }
    if (column == 0) store(part + size, Floats<2>{sweep.largest[h], sweep.weights[h]});
  }
  __syncthreads();

#pragma unroll 1
  for (int index = threadIdx.x; index < heads * size; index += kThreads) {
    const int h = index / size;
    const int i = index % size;
    const auto all = PartElement::merged(squad_parts + h * squads * part_floats(size), squads, size, i);
    if (division.parts == nullptr) {
      all.finish(op, token, first_head + h, i);
      continue;
    }
    float* part =
        division.parts + ((token * op.heads.query + first_head + h) * gridDim.z + blockIdx.z) * part_floats(size);
    part[i] = all.value;
    if (i == 0) store(part + size, Floats<2>{all.largest, all.weight});
  }
}

// The grid is tokens by query heads, and a thread has one element.
__global__ void merge_spans_kernel(const CachedAttention op, const float* parts, int spans) {
  await_earlier_kernels();
  const int size = op.heads.size;
  const float* own = parts + (blockIdx.x * gridDim.y + blockIdx.y) * spans * part_floats(size);
  PartElement::merged(own, spans, size, threadIdx.x).finish(op, blockIdx.x, blockIdx.y, threadIdx.x);
}

constexpr int kMostHeadsTogether = 8;
constexpr int64_t kEnoughBlocks = 1024;  // to fill any GPU; a constant, so that the sums follow from the shapes alone
constexpr int64_t kMostSpans = 64;
// Every reservation includes that workspace.
static_assert(kEnoughBlocks * kMostHeadsTogether * part_floats(kHeadSizes.back()) * sizeof(float) <=
              kMatmulWorkspaceBytes);

template <class T, int kHeads, int kPacks = 1>
void launch_attention(Stream& stream, const CachedAttention& op) {
  const int size = op.heads.size;
  const int64_t tokens = op.qkv.rows;
  const int64_t sets = op.heads.key_value * ceil_div(op.heads.query / op.heads.key_value, kHeads);
  const int64_t most_spans = std::clamp<int64_t>(kEnoughBlocks / (tokens * sets), 1, kMostSpans);
  constexpr int64_t kSpanMultiple = kHeads == kMostHeadsTogether ? 64 : 128;  // for as much work in a block
  const int64_t longest = std::min(op.longest, op.cache.context);
  const int span = round_up(ceil_div(longest, most_spans), kSpanMultiple);
  const int spans = ceil_div(longest, span);
  const int squad_lanes = std::bit_ceil<unsigned>(size / Slice<T, kPacks>::kSize);
  float* parts = spans > 1 ? stream.scratch({tokens * op.heads.query * spans * part_floats(size)}).floats : nullptr;

  const int64_t shared_bytes = kHeads * (kThreads / squad_lanes) * part_floats(size) * sizeof(float);
  stream.launch_early("cached_attention", cached_attention_kernel<T, kHeads, kPacks>,
                      {dim3(tokens, sets, spans), kThreads, shared_bytes}, op, Division{squad_lanes, span, parts});
  if (spans == 1) return;
  stream.launch_early("merge_spans", merge_spans_kernel, {dim3(tokens, op.heads.query), dim3(size)}, op, parts, spans);
}

}  // namespace

void cached_attention(Stream& stream, const CachedAttention& op) {
  with_element_type(op.qkv, {op.out, op.cache.keys, op.cache.values}, [&]<class T>(T) {
    const int64_t group = op.heads.query / op.heads.key_value;
    if constexpr (kHeadSizes.back() > kWarp * kPackSize<T>) {
      if (op.heads.size > kWarp * kPackSize<T>) return launch_attention<T, 4, 2>(stream, op);
    }
    if (group == 1) return launch_attention<T, 1>(stream, op);
    if (group <= 4) return launch_attention<T, 4>(stream, op);
    launch_attention<T, kMostHeadsTogether>(stream, op);
  });
}

}  // namespace trainer::cuda
