// With p = softmax(scale * q k^T) and delta = d_out . out for each query:
//   d_scores = scale * p * (d_out v^T - delta),  d_q = d_scores k,  d_k = d_scores^T q,  d_v = p^T d_out.
// One kernel owns queries and the next owns keys. Both work out p again, and in return every gradient has a single
// writer: there are no atomics, and no block waits for another.
// While the gradients are still in registers, they are turned back by the rotary angles and summed for the bias. Both
// are linear, so a block that has only a share of a gradient does the same. Past a row's end all gradients are zero.
#pragma once

#include "kernels/cuda/attention.cuh"

namespace trainer::cuda {

// Where many query heads have few key heads, there may be too few tiles of keys to fill the GPU. The queries that see a
// tile are then shared out among several blocks, whose results a third kernel adds up in order.
struct KeyShares {
  float* partial;  // [count, tokens, width], unused if the count is 1
  int count;
  int tokens;
  int width;  // of a token's keys and values

  DEVICE float* at(int share, int token) const { return partial + (share * tokens + token) * width; }
};

struct BackwardScratch {
  float* deltas;  // from the first kernel to the second, in the order of `log_sum_exp`
  KeyShares shares;
};

// No tiling owns fewer tokens.
template <class T>
constexpr int kLeastOwned = std::is_same_v<T, float> ? 32 : 64;

// Where a kernel's blocks leave their parts of the bias's gradient. See PendingSums.
struct BiasParts {
  float* first = nullptr;  // null if there is no bias
  int width = 0;

  // Of `d_bias`, a run of `width` columns from `column` on.
  static BiasParts put_off(Stream& stream, const AttentionBackward& op, int64_t column, int64_t width, int64_t count) {
    if (!op.d_bias) return {};
    float* const total = op.d_bias.data<float>() + column;
    return {stream.pending_sums().put_off({&total, 1}, count, width, op.accumulate), static_cast<int>(width)};
  }

  // The whole block must call. Each warp is done with its rows of `staging`.
  template <class S>
  DEVICE void leave(int part, int slot, const typename S::Result& gradient, typename S::Tile staging) const {
    if (first == nullptr) return;
    const auto sums_of = [&](int warp_offset) { return reinterpret_cast<float*>(staging.from(warp_offset).first); };
    __syncwarp();
    gradient.sum_columns(sums_of(S::warp_offset()));
    __syncthreads();
    write<S>(part, slot, [&](int column) {
      Floats<4> sum{};
      UNROLL for (int offset = 0; offset < S::kOwned; offset += S::kPerWarp) sum += load(sums_of(offset) + column);
      return sum;
    });
  }

  // For a block that has no tokens.
  template <class S>
  DEVICE void leave_zeros(int part, int slot) const {
    if (first != nullptr) write<S>(part, slot, [](int) { return Floats<4>{}; });
  }

 private:
  template <class S, class SumsAt>
  DEVICE void write(int part, int slot, SumsAt sums_at) const {
    const int column = 4 * threadIdx.x;
    if (column < S::kSize) store(first + part * width + slot * S::kSize + column, sums_at(column));
  }
};

// Undoes the rotation of a warp's tokens, from `position` on. A lane holds both elements of each of its pairs.
template <class S>
DEVICE void turn_back(typename S::Result& gradient, const Tensor& angles, const Job& job, int position) {
  if (!present(angles)) return;
  constexpr int kHalf = S::Result::kOwnColumns / 2;
  UNROLL for (int r = 0; r < S::Result::kOwnRows; ++r) {
    const float* row = element<float>(angles, min(position + gradient.row(r), job.length - 1) * S::kSize);
    UNROLL for (int c = 0; c < kHalf; c += 2) {
      const Pack<float, 2> cosines = load<2>(row + gradient.column(c));
      const Pack<float, 2> sines = load<2>(row + gradient.column(c) + S::kSize / 2);
      UNROLL for (int i = 0; i < 2; ++i) {
        const float low = gradient.values[r][c + i];
        const float high = gradient.values[r][c + i + kHalf];
        gradient.values[r][c + i] = low * cosines[i] + high * sines[i];
        gradient.values[r][c + i + kHalf] = high * cosines[i] - low * sines[i];
      }
    }
  }
}

// After the tiles, shared memory has room for the deltas of the owned queries, or for two buffers of the log-sum-exps
// and deltas of streaming ones.
template <class S>
constexpr int kSharedBytes = S::tile_bytes(2) + std::max(S::kOwned, 4 * S::kFetched) * sizeof(float);

template <class S>
DEVICE float* shared_statistics() {
  return reinterpret_cast<float*>(S::owned(2).first);
}

// A warp copies its queries' `d_out` into `tile` and finds their deltas on the way. Past the row's end all is zero.
template <class S>
DEVICE void prepare_queries(const AttentionBackward& op, const Job& job, int query, typename S::Tile tile,
                            float* deltas) {
  using T = typename S::T;
  const Vectors<T> out = job.vectors<S>(op.forward.out, job.head);
  const Vectors<T> d_out = job.vectors<S>(op.d_out, job.head);
  tile.template for_own_rows<kWarp, S::kPerWarp>([&](int row) {
    const bool exists = query + row < job.length;
    float delta = 0;
    tile.for_own_columns([&](int column) {
      const Pack<T> value = exists ? load(out.at(query + row) + column) : Pack<T>{};
      const Pack<T> gradient = exists ? load(d_out.at(query + row) + column) : Pack<T>{};
      store(tile.at(row, column), gradient);
      UNROLL for (int i = 0; i < kPackSize<T>; ++i) delta += value[i] * gradient[i];
    });
    delta = across_lanes(delta, Sum{}, tile.kRun);
    if (lane() % tile.kRun == 0) deltas[row] = delta;
  });
  __syncwarp();
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kLeastBlocks)
    query_gradient_kernel(const AttentionBackward op, const Schedule schedule, const Scoring scoring, float* deltas,
                          const BiasParts d_bias) {
  await_earlier_kernels();
  using Tile = typename S::Tile;
  using Result = typename S::Result;
  const Job job = schedule.job();
  if (job.is_empty<S>()) return d_bias.leave_zeros<S>(job.tile, job.head);
  S::fetch_owned(0, job.vectors<S>(op.forward.qkv, job.head), job.first_query<S>());
  const KeySweep<S> sweep(job, op.forward.qkv, op.forward.heads, scoring.mask);

  const int query = job.first_query<S>() + S::warp_offset();
  const int64_t first = job.first_statistic(op.forward.qkv, job.head) + query;
  const auto log_sum_exp = Floats<Result::kOwnRows>::from([&](int r) {
    return query + Result::row(r) < job.length ? *element<float>(op.forward.log_sum_exp, first + Result::row(r)) : 0;
  });
  const Tile staging = S::owned(1).from(S::warp_offset());
  float* warp_deltas = shared_statistics<S>() + S::warp_offset();
  prepare_queries<S>(op, job, query, staging, warp_deltas);
  if (lane() < S::kPerWarp && query + lane() < job.length) deltas[first + lane()] = warp_deltas[lane()];
  const auto delta = Floats<Result::kOwnRows>::from([&](int r) { return warp_deltas[Result::row(r)]; });

  const Tile queries = S::owned(0).from(S::mma_group_offset());
  const Tile d_out = S::owned(1).from(S::mma_group_offset());

  const float scale = op.forward.scale * kLog2E;
  Result d_queries{};
  sweep.run([&](int key, Tile keys, Tile values) {
    auto scores = dot_products<S::kPerWarp, S::kStep>(queries, keys);
    auto d_weights = dot_products<S::kPerWarp, S::kStep>(d_out, values);
    S::template await<1>(scores);
    scoring.cap.apply<S>(scores, d_weights, [&](int r, int) { return delta[r]; });
    scoring.mask.apply<false>(scores, query, key);
    scores.for_each([&](float& score, int r, int) { score = power_of_two(fmaf(score, scale, -log_sum_exp[r])); });
    S::await(d_weights);
    scores.for_each([&](float& weight, int r, int c) { weight *= d_weights.values[r][c] - delta[r]; });
    add_weighted(d_queries, scores, keys);
    S::await(d_queries);
  });

  d_queries.for_each([&](float& value, int, int) { value *= op.forward.scale; });
  turn_back<S>(d_queries, op.angles, job, query);
  d_queries.write_to(job.vectors<S>(op.d_qkv, job.head), query, staging);
  d_queries.template raise_amax<typename S::T>(op.amax, job.length - query);
  d_bias.leave<S>(job.tile, job.head, d_queries, S::owned(1));
}

// What a block that owns keys works out. With the largest heads, its registers hold only one of the two gradients.
enum class Gradients { kBoth, kOfKeys, kOfValues };

// Scores are transposed here: a row for each key. Queries past the row's end need no mask, as their `d_out` and delta
// are zero. The queries of all the heads in the group stream past, one head after another; the block takes its share.
template <class S, Gradients kWanted>
__global__ void __launch_bounds__(S::kThreads, S::kLeastBlocks)
    key_gradient_kernel(const AttentionBackward op, const Schedule schedule, const Scoring scoring, const float* deltas,
                        const KeyShares shares, const BiasParts d_bias) {
  await_earlier_kernels();
  using Tile = typename S::Tile;
  constexpr bool kOfKeys = kWanted != Gradients::kOfValues;
  constexpr bool kOfValues = kWanted != Gradients::kOfKeys;
  const Job job = schedule.job();
  const int key_head = job.head / shares.count;
  const int share = job.head % shares.count;
  const int part = job.tile * shares.count + share;
  if (job.is_empty<S>()) {
    if constexpr (kOfKeys) d_bias.leave_zeros<S>(part, key_head);
    if constexpr (kOfValues) d_bias.leave_zeros<S>(part, op.forward.heads.key_value + key_head);
    return;
  }
  const int first_key = job.rank * S::kOwned;
  S::fetch_owned(0, job.vectors<S>(op.forward.qkv, key_slot(op.forward.heads, key_head)), first_key);
  if constexpr (kOfKeys)
    S::fetch_owned(1, job.vectors<S>(op.forward.qkv, value_slot(op.forward.heads, key_head)), first_key);
  const int end_query = min(job.length, scoring.mask.end_query(first_key + S::kOwned - 1));

  // Moves on to the next item's first query, and says whether that begins another head.
  const auto advance = [&](int& query) {
    const bool wraps = query + S::kFetched >= end_query;
    query = wraps ? first_key : query + S::kFetched;
    return wraps;
  };
  const auto statistics_of = [](int item) { return shared_statistics<S>() + item % 2 * 2 * S::kFetched; };
  const int group = group_size(op.forward.heads);
  const int items_per_head = (end_query - first_key - 1) / S::kFetched + 1;
  const int first_item = group * items_per_head * share / shares.count;
  const int end_item = group * items_per_head * (share + 1) / shares.count;
  int first_query = first_key + first_item % items_per_head * S::kFetched;
  int next_head = key_head * group + first_item / items_per_head;
  int next_query = first_query;
  const auto fetch = [&](int item) {
    S::fetch_streaming(item, job.vectors<S>(op.forward.qkv, next_head), job.vectors<S>(op.d_out, next_head),
                       next_query);
    static_assert(2 * S::kFetched <= S::kThreads);
    if (threadIdx.x < 2 * S::kFetched) {
      const int query = next_query + threadIdx.x % S::kFetched;
      const float* source = threadIdx.x < S::kFetched ? element<float>(op.forward.log_sum_exp, 0) : deltas;
      start_copy<sizeof(float)>(statistics_of(item) + threadIdx.x,
                                source + job.first_statistic(op.forward.qkv, next_head) + query, query < job.length);
    }
    if (advance(next_query)) ++next_head;
  };
  fetch(0);

  const auto of_column = [](const float* values, int c) { return load<2>(values + S::Scores::column(c & ~1))[c % 2]; };
  const float scale = op.forward.scale * kLog2E;
  const int key = first_key + S::warp_offset();
  const int mma_group_key = first_key + S::mma_group_offset();
  const Tile keys = S::owned(0).from(S::mma_group_offset());
  const Tile values = S::owned(1).from(S::mma_group_offset());
  typename S::Result d_keys{};
  typename S::Result d_values{};

  pipeline<S>(0, end_item - first_item, fetch, [&](int item) {
#pragma unroll 1
    for (int offset = 0; offset < S::kFetched; offset += S::kStep) {
      const int query = first_query + offset;
      if (query + S::kStep <= mma_group_key || query >= end_query) continue;
      if (scoring.mask.first_key(query) >= mma_group_key + S::kPerMmaGroup) continue;
      const Tile queries = S::streaming(item, 0).from(offset);
      const Tile d_out = S::streaming(item, 1).from(offset);
      const float* log_sum_exp = statistics_of(item) + offset;
      const float* delta = log_sum_exp + S::kFetched;

      auto weights = dot_products<S::kPerWarp, S::kStep>(keys, queries);
      typename S::Scores d_scores;
      if constexpr (kOfKeys) {
        d_scores = dot_products<S::kPerWarp, S::kStep>(values, d_out);
        S::template await<1>(weights);
        scoring.cap.apply<S>(weights, d_scores, [&](int, int c) { return of_column(delta, c); });
      } else {
        S::await(weights);
        scoring.cap.apply<S>(weights);
      }
      scoring.mask.apply<true>(weights, query, key);
      weights.for_each(
          [&](float& score, int, int c) { score = power_of_two(fmaf(score, scale, -of_column(log_sum_exp, c))); });
      if constexpr (kOfValues) add_weighted(d_values, weights, d_out);
      if constexpr (kOfKeys) {
        S::template await<kOfValues ? 1 : 0>(d_scores);
        d_scores.for_each(
            [&](float& value, int r, int c) { value = weights.values[r][c] * (value - of_column(delta, c)); });
        add_weighted(d_keys, d_scores, queries);
      }
      if constexpr (kWanted == Gradients::kBoth) {
        S::await(d_values, d_keys);
      } else {
        S::await(kOfKeys ? d_keys : d_values);
      }
    }
    advance(first_query);
  });

  const auto write = [&](const typename S::Result& gradient, int slot, int vector) {
    const int after_queries = slot - op.forward.heads.query;
    if (shares.count == 1) {
      gradient.write_to(job.vectors<S>(op.d_qkv, slot), key, S::owned(vector).from(S::warp_offset()));
      gradient.template raise_amax<typename S::T>(op.amax, job.length - key);
    } else {
      float* first = shares.at(share, job.start) + after_queries * S::kSize;
      gradient.write_to({first, shares.width, job.length}, key);
    }
    d_bias.leave<S>(part, after_queries, gradient, S::owned(vector));
  };
  if constexpr (kOfKeys) {
    d_keys.for_each([&](float& value, int, int) { value *= op.forward.scale; });
    turn_back<S>(d_keys, op.angles, job, key);
    write(d_keys, key_slot(op.forward.heads, key_head), 0);
  }
  if constexpr (kOfValues) write(d_values, value_slot(op.forward.heads, key_head), 1);
}

template <class S>
LaunchShape backward_shape(const Schedule& schedule) {
  static_assert(kSharedBytes<S> <= S::kMostSharedBytes && S::kOwned >= kLeastOwned<typename S::T>);
  return {dim3(schedule.blocks()), S::kThreads, kSharedBytes<S>};
}

template <class S>
void launch_query_gradient(Stream& stream, const AttentionBackward& op, const BackwardScratch& scratch) {
  const Schedule schedule(op.forward.rows, op.forward.heads.query, S::kOwned);
  const auto d_bias = BiasParts::put_off(stream, op, 0, op.forward.heads.out_width(), schedule.blocks_per_head());
  stream.launch_early("query_gradient", query_gradient_kernel<S>, backward_shape<S>(schedule), op, schedule,
                      Scoring(op.forward), scratch.deltas, d_bias);
}

template <class S>
void launch_key_gradient(Stream& stream, const AttentionBackward& op, const BackwardScratch& scratch) {
  const Schedule schedule(op.forward.rows, op.forward.heads.key_value * scratch.shares.count, S::kOwned);
  const auto d_bias = BiasParts::put_off(stream, op, op.forward.heads.out_width(), scratch.shares.width,
                                         schedule.blocks_per_head() * scratch.shares.count);
  const auto launch = [&](const char* name, auto* kernel) {
    stream.launch_early(name, kernel, backward_shape<S>(schedule), op, schedule, Scoring(op.forward), scratch.deltas,
                        scratch.shares, d_bias);
  };
  if constexpr (S::kSize <= 128) {
    launch("key_gradient", key_gradient_kernel<S, Gradients::kBoth>);
  } else {
    launch("key_gradient", key_gradient_kernel<S, Gradients::kOfKeys>);
    launch("value_gradient", key_gradient_kernel<S, Gradients::kOfValues>);
  }
}

}  // namespace trainer::cuda
