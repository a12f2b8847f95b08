// Causal attention, tile by tile, in the manner of FlashAttention.
//
// Scores are held transposed, one query to a lane. The softmax then never sums across a vector, and keys and values
// are read where they lie in `qkv`. Scores and the log-sum-exp are in base 2; the latter is stored head by head.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/curves.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTile = 64;
// On the diagonal and at a window's far edge, keys come in strips of this many, each of which skips the queries that
// see none of it.
constexpr int64_t kStrip = kLineFloats;
// A task of the backward pass pairs this many queries with this many keys.
constexpr int64_t kSegment = 8 * kTile;

// Consecutive tokens of one row.
struct Span {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
  // Empty, or less, where this span is too short.
  Span part(int64_t offset, int64_t most) const { return {first + offset, std::min(most, count - offset)}; }
};

Span span_of(const Rows& rows, int64_t row) {
  const int32_t* starts = rows.starts.data<int32_t>();
  return {starts[row], starts[row + 1] - starts[row]};
}

// Without a window, one that hides nothing even from the lanes after a row's end.
int64_t window_of(const Attention& op) { return op.window > 0 ? std::min<int64_t>(op.window, INT32_MAX) : INT32_MAX; }

// The columns of each head in a tensor that is laid out like `qkv`.
struct HeadColumns {
  const Tensor& tensor;
  const Heads& heads;

  Tile query(int64_t head, int64_t token) const { return {row_of(tensor, token) + head * heads.size, tensor.cols}; }
  Tile key(int64_t kv_head, int64_t token) const { return query(heads.query + kv_head, token); }
  Tile value(int64_t kv_head, int64_t token) const { return key(heads.key_value + kv_head, token); }
};

// One thread's scratch. The names that end in _t are transposed: [head size or keys, queries].
class Workspace {
 public:
  static int64_t floats(const Heads& heads) {
    return (2 * kTile + 3) * kTile + (5 * kTile + 2 * kSegment) * round_up(heads.size, kLineFloats);
  }

  Workspace(const Team& team, int thread, const Heads& heads)
      : next_(team.scratch(team.threads() * floats(heads)) + thread * floats(heads)),
        padded_size_(round_up(heads.size, kLineFloats)) {}

 private:
  Tile take(int64_t rows, int64_t columns) {
    next_ += rows * columns;
    return {next_ - rows * columns, columns};
  }

  float* next_;
  int64_t padded_size_;

 public:
  const Tile weights_t = take(kTile, kTile);
  const Tile d_scores_t = take(kTile, kTile);
  const Tile query_t = take(padded_size_, kTile);
  const Tile result_t = take(padded_size_, kTile);  // the output, or the gradient of the queries
  const Tile d_out_t = take(padded_size_, kTile);
  const Tile query = take(kTile, padded_size_);
  const Tile d_out = take(kTile, padded_size_);
  const Tile d_key = take(kSegment, padded_size_);
  const Tile d_value = take(kSegment, padded_size_);
  float* const peak = take(1, kTile).data;  // the largest score so far, or the log-sum-exp
  float* const total = take(1, kTile).data;
  float* const d_mean = take(1, kTile).data;  // of the weights' gradients, under the weights
};

// Some keys, and the lanes of a tile of queries that see any of them.
struct Block {
  Span keys;
  int64_t first_lane;
  int64_t end_lane;
  bool diagonal;
  int64_t reach;  // from this lane on, the first key lies before the window

  int64_t lanes() const { return end_lane - first_lane; }
  Tile of(Tile tile_t) const { return tile_t.from(0, first_lane); }

  // Sends the scores of keys that come after their query to minus infinity. `key` counts from the block's first.
  HWY_INLINE Floats mask(Floats scores, int64_t key, int64_t lane) const {
    const int64_t hidden = first_lane + key - lane;
    if (!diagonal || hidden <= 0) return scores;
    return IfThenElse(hn::FirstN(kFloats, hidden), splat(-kInfinity), scores);
  }

  // Overwrites what belongs to the keys that lie before their query's window.
  void hide_old_keys(Tile tile_t, float filler) const {
    for (int64_t key = 0; key < std::min(keys.count, end_lane - reach); ++key) {
      std::fill(tile_t.row(key) + std::max<int64_t>(reach + key, 0), tile_t.row(key) + end_lane, filler);
    }
  }
};

// Visits those of `keys` that a tile of queries sees. Both spans start at the edge of a tile.
template <class Visit>
HWY_INLINE void for_blocks(Span queries, Span keys, int64_t window, const Visit& visit) {
  const auto block_of = [&](Span some) {
    const int64_t lane = some.first - queries.first;
    const int64_t end_lane = round_up(std::min(queries.count, lane + some.count - 1 + window), kLanes);
    return Block{some, std::max<int64_t>(lane, 0), end_lane, lane >= 0, lane + window};
  };
  const int64_t unseen = std::max<int64_t>(queries.first + 1 - window - keys.first, 0);
  for (int64_t offset = unseen / kStrip * kStrip; keys.first + offset < std::min(keys.end(), queries.end());) {
    const int64_t key = keys.first + offset;
    const bool whole_tile = offset % kTile == 0 && key < queries.first && key + window >= queries.end();
    const Span some{key, whole_tile ? kTile : std::min(kStrip, queries.end() - key)};
    visit(block_of(some));
    offset += some.count;
  }
}

void clear(Tile tile, int64_t rows) { std::fill_n(tile.data, rows * tile.stride, 0.0F); }

// Lanes without a query are computed too. Zeros keep them clear of the slow arithmetic of subnormal numbers.
void load_transposed(Tile to, Tile from, int64_t queries, int64_t size) {
  if (queries % kLanes != 0) clear(to, size);
  transpose(to, from, queries, size);
}

void load_padded(Tile to, Tile from, int64_t queries, int64_t size) {
  if (size != to.stride) clear(to, queries);
  copy_scaled(to, false, from, queries, size, 1);
}

void load_queries(const Workspace& w, Tile query, int64_t count, int64_t size, float scale) {
  load_transposed(w.query_t, query, count, size);
  copy_scaled(w.query_t, false, w.query_t, size, round_up(count, kLanes), scale * kLog2E);
}

void cap_scores(const Workspace& w, const Block& block, float cap) {
  for (int64_t key = 0; key < block.keys.count; ++key) {
    float* scores = block.of(w.weights_t).row(key);
    for_vectors(block.lanes(), [&](auto at) HWY_ATTR { at.set(scores, soft_capped(at.get(scores), cap).value); });
  }
}

// Turns a block's scores into weights relative to the new peak, and brings the sums so far to that peak too.
void advance_softmax(const Workspace& w, const Block& block, int64_t size) {
  for (int64_t lane = block.first_lane; lane < block.end_lane; lane += kLanes) {
    const WholeVector at{lane};
    const auto score = [&](int64_t key) HWY_ATTR { return block.mask(at.get(w.weights_t.row(key)), key, lane); };
    Floats peak = at.get(w.peak);
    for (int64_t key = 0; key < block.keys.count; ++key) peak = Max(peak, score(key));

    Floats total = splat(0);
    for (int64_t key = 0; key < block.keys.count; ++key) {
      const Floats weight = power_of_two(score(key) - peak);
      at.set(w.weights_t.row(key), weight);
      total += weight;
    }
    const Floats fade = power_of_two(at.get(w.peak) - peak);
    at.set(w.peak, peak);
    at.set(w.total, MulAdd(at.get(w.total), fade, total));
    for (int64_t i = 0; i < size; ++i) at.set(w.result_t.row(i), at.get(w.result_t.row(i)) * fade);
  }
}

void attend(const Attention& op, const Workspace& w, Span row, Span queries, int64_t head) {
  const HeadColumns qkv{op.qkv, op.heads};
  const int64_t size = op.heads.size;
  const int64_t kv_head = head / (op.heads.query / op.heads.key_value);

  load_queries(w, qkv.query(head, queries.first), queries.count, size, op.scale);
  clear(w.result_t, size);
  // Finite, since a query may see no key of the first blocks.
  std::fill_n(w.peak, kTile, std::numeric_limits<float>::lowest());
  std::fill_n(w.total, kTile, 0.0F);

  for_blocks(queries, row, window_of(op), [&](const Block& block) HWY_ATTR {
    const Span keys = block.keys;
    multiply(block.of(w.weights_t), false, as_is(qkv.key(kv_head, keys.first)), block.of(w.query_t),
             {keys.count, block.lanes(), size});
    if (op.soft_cap > 0) cap_scores(w, block, op.soft_cap * kLog2E);
    block.hide_old_keys(w.weights_t, -kInfinity);
    advance_softmax(w, block, size);
    multiply(block.of(w.result_t), true, transposed(qkv.value(kv_head, keys.first)), block.of(w.weights_t),
             {size, block.lanes(), keys.count});
  });

  for (int64_t lane = 0; lane < queries.count; lane += kLanes) {
    const WholeVector at{lane};
    const Floats share = splat(1) / at.get(w.total);
    for (int64_t i = 0; i < size; ++i) at.set(w.result_t.row(i), at.get(w.result_t.row(i)) * share);
  }
  transpose(HeadColumns{op.out, op.heads}.query(head, queries.first), w.result_t, size, queries.count);
  float* log_sum_exp = op.log_sum_exp.data<float>() + head * op.qkv.rows + queries.first;
  for (int64_t i = 0; i < queries.count; ++i) log_sum_exp[i] = w.peak[i] + std::log2(w.total[i]);
}

void attention(const Team& team, const Attention& op) {
  const int64_t tiles = ceil_div(op.rows.longest, kTile);
  // A head's tiles follow one another, to find its keys in the cache; the last, which sees the most, goes first.
  team.for_tasks(op.rows.count() * op.heads.query * tiles, [&](int64_t task, int thread) HWY_ATTR {
    const Span row = span_of(op.rows, task / tiles / op.heads.query);
    const Span queries = row.part((tiles - 1 - task % tiles) * kTile, kTile);
    if (queries.count > 0) attend(op, Workspace(team, thread, op.heads), row, queries, task / tiles % op.heads.query);
  });
}

// Turns a block's scores into weights, and the weights' gradients into those of the scores.
template <bool kCapped>
void softmax_backward(const Workspace& w, const Block& block, float cap) {
  for (int64_t lane = block.first_lane; lane < block.end_lane; lane += kLanes) {
    const WholeVector at{lane};
    const Floats log_sum_exp = at.get(w.peak);
    const Floats d_mean = at.get(w.d_mean);
    for (int64_t key = 0; key < block.keys.count; ++key) {
      const Floats raw = at.get(w.weights_t.row(key));
      const Curve score = kCapped ? soft_capped(raw, cap) : Curve{raw, splat(1)};
      const Floats weight = power_of_two(block.mask(score.value, key, lane) - log_sum_exp);
      const Floats d_score = weight * (at.get(w.d_scores_t.row(key)) - d_mean);
      at.set(w.weights_t.row(key), weight);
      at.set(w.d_scores_t.row(key), kCapped ? d_score * score.slope : d_score);
    }
  }
  block.hide_old_keys(w.weights_t, 0);
  block.hide_old_keys(w.d_scores_t, 0);
}

void load_for_backward(const AttentionBackward& op, const Workspace& w, Span queries, int64_t head) {
  const int64_t size = op.forward.heads.size;
  const auto tile_of = [&](const Tensor& tensor) {
    return HeadColumns{tensor, op.forward.heads}.query(head, queries.first);
  };
  load_padded(w.query, tile_of(op.forward.qkv), queries.count, size);
  load_padded(w.d_out, tile_of(op.d_out), queries.count, size);
  load_queries(w, w.query, queries.count, size, op.forward.scale);
  load_transposed(w.d_out_t, w.d_out, queries.count, size);

  std::fill_n(w.peak, kTile, 0.0F);
  std::fill_n(w.d_mean, kTile, 0.0F);
  std::copy_n(op.forward.log_sum_exp.data<float>() + head * op.forward.qkv.rows + queries.first, queries.count, w.peak);
  const Tile out = tile_of(op.forward.out);
  for (int64_t i = 0; i < queries.count; ++i) w.d_mean[i] = dot(w.d_out.row(i), out.row(i), size);
}

// Leaves the unscaled gradient of a tile of queries in `w.query`, and adds to those of the keys and values.
void attend_backward(const AttentionBackward& op, const Workspace& w, Span queries, Span segment, int64_t head,
                     int64_t kv_head) {
  const HeadColumns qkv{op.forward.qkv, op.forward.heads};
  const int64_t size = op.forward.heads.size;
  load_for_backward(op, w, queries, head);
  clear(w.result_t, size);

  for_blocks(queries, segment, window_of(op.forward), [&](const Block& block) HWY_ATTR {
    const Span keys = block.keys;
    const Tile key = qkv.key(kv_head, keys.first);
    const Tile weights_t = block.of(w.weights_t);
    const Tile d_scores_t = block.of(w.d_scores_t);

    const ProductShape per_score{keys.count, block.lanes(), size};
    multiply(weights_t, false, as_is(key), block.of(w.query_t), per_score);
    multiply(d_scores_t, false, as_is(qkv.value(kv_head, keys.first)), block.of(w.d_out_t), per_score);
    (op.forward.soft_cap > 0 ? softmax_backward<true> : softmax_backward<false>)(w, block,
                                                                                 op.forward.soft_cap * kLog2E);

    const int64_t seeing = std::min(queries.count, block.end_lane) - block.first_lane;
    const ProductShape per_key{keys.count, round_up(size, kLanes), seeing};
    const int64_t place = keys.first - segment.first;
    multiply(w.d_value.from(place, 0), true, as_is(weights_t), w.d_out.from(block.first_lane, 0), per_key);
    multiply(w.d_key.from(place, 0), true, as_is(d_scores_t), w.query.from(block.first_lane, 0), per_key);
    multiply(block.of(w.result_t), true, transposed(key), d_scores_t, {size, block.lanes(), keys.count});
  });
  transpose(w.query, w.result_t, size, queries.count);
}

// What flows between a segment of queries and a segment of keys, for all the heads that share those keys.
void pair_segments(const AttentionBackward& op, const Workspace& w, Span queries, Span keys, int64_t kv_head) {
  const HeadColumns d_qkv{op.d_qkv, op.forward.heads};
  const int64_t size = op.forward.heads.size;
  const int64_t group = op.forward.heads.query / op.forward.heads.key_value;
  const bool accumulate = queries.first != keys.first;
  const int64_t seeing = std::min(queries.count, keys.end() - 1 + window_of(op.forward) - queries.first);

  clear(w.d_key, keys.count);
  clear(w.d_value, keys.count);
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int64_t offset = 0; offset < seeing; offset += kTile) {
      const Span tile = queries.part(offset, kTile);
      attend_backward(op, w, tile, keys, head, kv_head);
      copy_scaled(d_qkv.query(head, tile.first), accumulate, w.query, tile.count, size, op.forward.scale);
    }
  }
  copy_scaled(d_qkv.key(kv_head, keys.first), accumulate, w.d_key, keys.count, size, op.forward.scale);
  copy_scaled(d_qkv.value(kv_head, keys.first), accumulate, w.d_value, keys.count, size, 1);
}

// Each round takes the pairs of segments that lie one distance apart. No two of them share queries or keys, so they
// add to `d_qkv` directly and in a fixed order, and no score is computed twice. Round 0 writes all of it first.
void attention_backward(const Team& team, const AttentionBackward& op) {
  const int64_t segments = ceil_div(op.forward.rows.longest, kSegment);
  const int64_t distances = std::min(segments, 1 + ceil_div(window_of(op.forward) - 1, kSegment));
  for (int64_t distance = 0; distance < distances; ++distance) {
    const int64_t pairs = segments - distance;
    team.for_tasks(op.forward.rows.count() * pairs * op.forward.heads.key_value,
                   [&](int64_t task, int thread) HWY_ATTR {
                     const Span row = span_of(op.forward.rows, task / op.forward.heads.key_value / pairs);
                     const int64_t pair = task / op.forward.heads.key_value % pairs;
                     const Span queries = row.part((pair + distance) * kSegment, kSegment);
                     if (queries.count <= 0) return;
                     pair_segments(op, Workspace(team, thread, op.forward.heads), queries,
                                   row.part(pair * kSegment, kSegment), task % op.forward.heads.key_value);
                   });
  }
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

int64_t attention_scratch_per_thread(const Heads& heads) { return HWY_STATIC_DISPATCH(Workspace)::floats(heads); }

TRAINER_DISPATCH(attention, Attention)
TRAINER_DISPATCH(attention_backward, AttentionBackward)

}  // namespace trainer::cpu
#endif
