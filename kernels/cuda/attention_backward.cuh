// With p = softmax(scale * q k^T) and delta = d_out . out for each query:
//   d_scores = scale * p * (d_out v^T - delta),  d_q = d_scores k,  d_k = d_scores^T q,  d_v = p^T d_out.
// One kernel owns queries and the next owns keys. Both work out p again, and in return every gradient has a single
// writer: there are no atomics, no fp32 copies of the gradients, and no block waits for another.
#include "kernels/cuda/attention.cuh"

namespace trainer::cuda {
namespace {

// A warp that owns keys holds two results, so only small heads leave it the registers for 32 of them.
template <class T, int kSize>
struct BackwardTiling : Tiling<T, kSize, 4, (kSize <= 64 ? 32 : 16), (kSize <= 96 ? 64 : 32), 32> {};

template <int kSize>
struct BackwardTiling<float, kSize> : Tiling<float, kSize, (kSize <= 96 ? 4 : 2), 16, (kSize <= 64 ? 32 : 16), 16> {};

// What the first kernel leaves for the second, for each query and head.
struct alignas(8) Statistics {
  float log_sum_exp;
  float delta;
};

// After the tiles, shared memory has room for the statistics of the owned queries, or of two buffers of streaming ones.
template <class S>
constexpr int kSharedBytes = S::tile_bytes(2) + std::max(S::kOwned, 2 * S::kFetched) * sizeof(Statistics);

template <class S>
DEVICE Statistics* shared_statistics() {
  return reinterpret_cast<Statistics*>(S::owned(2).first);
}

// A warp copies its queries' `d_out` into `tile` and finds their statistics on the way, for itself in `own` and for the
// next kernel in `all`. Past the row's end all is zero.
template <class S>
DEVICE void prepare_queries(const AttentionBackward& op, const Job& job, int query, typename S::Tile tile,
                            Statistics* own, Statistics* all) {
  using T = typename S::T;
  const Vectors<T> out = job.vectors<S>(op.out, job.head);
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
    if (lane() % tile.kRun == 0) own[row] = {0, delta};
  });
  __syncwarp();
  if (lane() < S::kPerWarp && query + lane() < job.length) {
    const int64_t index = job.first_statistic(op.qkv, job.head) + query + lane();
    all[index] = own[lane()] = {*element<float>(op.log_sum_exp, index), own[lane()].delta};
  }
  __syncwarp();
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kLeastBlocks)
    query_gradient_kernel(const AttentionBackward op, const Schedule schedule, Statistics* statistics) {
  using Tile = typename S::Tile;
  const Job job = schedule.job();
  if (job.is_empty<S>()) return;
  S::fetch_owned(0, job.vectors<S>(op.qkv, job.head), job.first_query<S>());
  const KeySweep<S> sweep(job, op.qkv, op.heads);

  const int query = job.first_query<S>() + S::warp_offset();
  const Tile queries = S::owned(0).from(S::warp_offset());
  const Tile d_out = S::owned(1).from(S::warp_offset());
  Statistics* warp_statistics = shared_statistics<S>() + S::warp_offset();
  prepare_queries<S>(op, job, query, d_out, warp_statistics, statistics);

  const float scale = op.scale * kLog2E;
  typename S::Result d_queries{};
  Statistics own[d_queries.kOwnRows];
  UNROLL for (int r = 0; r < d_queries.kOwnRows; ++r) own[r] = warp_statistics[d_queries.row(r)];

  sweep.run(queries, [&](typename S::Scores& scores, Tile keys, Tile values) {
    const auto d_weights = dot_products<S::kPerWarp, S::kStep>(d_out, values);
    scores.for_each([&](float& score, int r, int c) {
      score = power_of_two(fmaf(score, scale, -own[r].log_sum_exp)) * (d_weights.values[r][c] - own[r].delta);
    });
    add_weighted(d_queries, scores, keys);
  });

  d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
  d_queries.write_to(job.vectors<S>(op.d_qkv, job.head), query, queries);
}

// Scores are transposed here: a row for each key. Queries past the row's end need no mask, as their `d_out` and delta
// are zero. The queries of all the heads in the group stream past, one head after another.
template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kLeastBlocks)
    key_gradient_kernel(const AttentionBackward op, const Schedule schedule, const Statistics* statistics) {
  using Tile = typename S::Tile;
  const Job job = schedule.job();
  if (job.is_empty<S>()) return;
  const int first_key = job.rank * S::kOwned;
  S::fetch_owned(0, job.vectors<S>(op.qkv, key_slot(op.heads, job.head)), first_key);
  S::fetch_owned(1, job.vectors<S>(op.qkv, value_slot(op.heads, job.head)), first_key);

  // Moves on to the next item's first query, and says whether that begins another head.
  const auto advance = [&](int& query) {
    const bool wraps = query + S::kFetched >= job.length;
    query = wraps ? first_key : query + S::kFetched;
    return wraps;
  };
  const auto statistics_of = [](int item) { return shared_statistics<S>() + item % 2 * S::kFetched; };
  const int group = group_size(op.heads);
  int next_head = job.head * group;
  int next_query = first_key;
  const auto fetch = [&](int item) {
    S::fetch_streaming(item, job.vectors<S>(op.qkv, next_head), job.vectors<S>(op.d_out, next_head), next_query);
    if (threadIdx.x < S::kFetched) {
      const int query = next_query + threadIdx.x;
      const Statistics* source = statistics + job.first_statistic(op.qkv, next_head) + min(query, job.length - 1);
      start_copy<sizeof(Statistics)>(statistics_of(item) + threadIdx.x, source, query < job.length);
    }
    if (advance(next_query)) ++next_head;
  };
  fetch(0);

  const float scale = op.scale * kLog2E;
  const int key = first_key + S::warp_offset();
  const Tile keys = S::owned(0).from(S::warp_offset());
  const Tile values = S::owned(1).from(S::warp_offset());
  typename S::Result d_keys{};
  typename S::Result d_values{};

  const int items_per_head = (job.length - first_key - 1) / S::kFetched + 1;
  int first_query = first_key;
  pipeline(group * items_per_head, fetch, [&](int item) {
#pragma unroll 1
    for (int offset = 0; offset < S::kFetched; offset += S::kStep) {
      const int query = first_query + offset;
      if (query + S::kStep <= key || query >= job.length) continue;
      const Tile queries = S::streaming(item, 0).from(offset);
      const Tile d_out = S::streaming(item, 1).from(offset);
      const Statistics* of_query = statistics_of(item) + offset;

      auto weights = dot_products<S::kPerWarp, S::kStep>(keys, queries);
      hide_later_keys<true>(weights, query, key);
      weights.for_each([&](float& score, int, int c) {
        score = power_of_two(fmaf(score, scale, -of_query[weights.column(c)].log_sum_exp));
      });
      add_weighted(d_values, weights, d_out);

      auto d_scores = dot_products<S::kPerWarp, S::kStep>(values, d_out);
      d_scores.for_each([&](float& value, int r, int c) {
        value = weights.values[r][c] * (value - of_query[weights.column(c)].delta);
      });
      add_weighted(d_keys, d_scores, queries);
    }
    advance(first_query);
  });

  d_keys.for_each([&](float& value, int, int) { value *= op.scale; });
  d_keys.write_to(job.vectors<S>(op.d_qkv, key_slot(op.heads, job.head)), key, keys);
  d_values.write_to(job.vectors<S>(op.d_qkv, value_slot(op.heads, job.head)), key, values);
}

ScratchSize scratch_for(int64_t tokens, const Heads& heads) {
  return {.floats = tokens * heads.query * static_cast<int64_t>(sizeof(Statistics) / sizeof(float))};
}

template <class S>
void launch(Stream& stream, const AttentionBackward& op) {
  static_assert(kSharedBytes<S> <= kMostSharedBytes);
  auto* statistics = reinterpret_cast<Statistics*>(stream.scratch(scratch_for(op.qkv.rows, op.heads)).floats);
  const auto over_heads = [&](const char* name, auto kernel, int64_t heads) {
    const Schedule schedule(op.rows, heads, S::kOwned);
    stream.launch(name, kernel, {dim3(schedule.blocks()), S::kThreads, kSharedBytes<S>}, op, schedule, statistics);
  };
  over_heads("query_gradient", query_gradient_kernel<S>, op.heads.query);
  over_heads("key_gradient", key_gradient_kernel<S>, op.heads.key_value);
}

}  // namespace

void attention_backward(Stream& stream, const AttentionBackward& op) {
  with_element_type(op.qkv, {op.out, op.d_out, op.d_qkv}, [&]<class T>(T) {
    with_head_size(op.heads.size, [&]<class Size>(Size) { launch<BackwardTiling<T, Size::value>>(stream, op); });
  });
}

ScratchSize attention_scratch(const Workload& workload) { return scratch_for(workload.tokens, workload.heads); }

}  // namespace trainer::cuda
