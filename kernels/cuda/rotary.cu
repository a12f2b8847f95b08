// A warp takes a token at a time, and its teams of a few lanes take a head each.
#include <bit>

#include "kernels/cuda/amax.cuh"
#include "kernels/cuda/rotary.cuh"

namespace trainer::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kLargestHead = 2 * kWarp * kPackSize<float>;  // a team is at most a warp
constexpr int kMostStaged = 4 * kWarp;                      // the angles that a warp loads with one instruction

// The gradients of the two weights, half by half.
enum Total { kQueryLow, kQueryHigh, kKeyLow, kKeyHigh, kTotals };

bool can_stage_angles(const Rope& op) { return op.angles && op.angles.cols <= kMostStaged; }

// This lane's angles for a token. Where there are none, they turn by nothing.
template <class T>
DEVICE Halves<T> unstaged_angles(const Rope& op, int token) {
  if (present(op.angles) && own_column<T>() < op.heads.size / 2)
    return angles_at<T>(op.angles, int_at(op.rows.positions, token));
  return {Floats<kPackSize<T>>::from([](int) { return 1.0F; }), {}};
}

// The angles are fp32 whatever T is, so a lane's own are too far apart to load from global memory without waste. The
// whole warp must call.
template <class T>
DEVICE Halves<T> staged_angles(const Rope& op, int token) {
  __shared__ __align__(kPackBytes) float staged[kWarps][kMostStaged];
  const int lane = thread_in_block() % kWarp;
  const int warp = thread_in_block() / kWarp;
  const int size = op.heads.size;
  const bool has_column = own_column<T>() < size / 2;
  const float* row = element<float>(op.angles, int_at(op.rows.positions, token), 0);
  __syncwarp();
  if (4 * lane < size) store(&staged[warp][4 * lane], load(row + 4 * lane));
  __syncwarp();
  Halves<T> angles{};
  UNROLL for (int i = 0; i < kPackSize<T>; ++i) {
    angles.low[i] = has_column ? staged[warp][own_column<T>() + i] : 0;
    angles.high[i] = has_column ? staged[warp][own_column<T>() + i + size / 2] : 0;
  }
  return angles;
}

// Calls `visit(place, angles)` for every query and key head of this warp's tokens.
template <class T, bool kStaged, class Visit>
DEVICE void for_own_heads(const Rope& op, Visit visit) {
  const int warp = thread_in_block() / kWarp;
  const int size = op.heads.size;
  const int heads = op.heads.query + op.heads.key_value;
  const int teams = kWarp / blockDim.x;
  const bool has_column = own_column<T>() < size / 2;

  for (int token = blockIdx.y * kWarps + warp; token < op.rows.positions.rows; token += gridDim.y * kWarps) {
    const Halves<T> angles = kStaged ? staged_angles<T>(op, token) : unstaged_angles<T>(op, token);
    for (int first = 0; first < heads; first += teams) {
      const int head = first + threadIdx.y % teams;
      visit(Place<T>{token, head, size, has_column && head < heads}, angles);
    }
  }
}

// In these cases, the compiler for some GPU would spill a register to fit one more block. Zero sets no bound.
template <class T, bool kNormed, bool kStaged>
constexpr int kLeastBlocks = kNormed && (std::is_same_v<T, float> || !kStaged) ? 2 : 0;

template <class T, bool kNormed, bool kStaged>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<T, kNormed, kStaged>) rope_kernel(const Rope op) {
  await_earlier_kernels();
  for_own_heads<T, kStaged>(op, [&](const Place<T>& place, const Halves<T>& angles) {
    Halves<T> x = place.read(op.qkv);
    if constexpr (kNormed) {
      if (present(op.unnormed)) place.write(op.unnormed, x);
      x = x * place.norm_scale(x, op.eps) * place.read_gain(op);
    }
    place.write(op.qkv, x.turned(angles, 1));
  });
}

template <class T, bool kNormed, bool kStaged>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<T, kNormed, kStaged>)
    rope_backward_kernel(const RopeBackward op, const ColumnSums totals) {
  await_earlier_kernels();
  Halves<T> d_q_weight{};
  Halves<T> d_k_weight{};
  Amax<T> amax(op.amax);
  const auto see = [&](const Halves<T>& halves) {
    amax.see(halves.low);
    amax.see(halves.high);
  };
  for_own_heads<T, kStaged>(op.forward, [&](const Place<T>& place, const Halves<T>& angles) {
    Halves<T> gradient = place.read(op.d_qkv).turned(angles, -1);
    if constexpr (kNormed) {
      const Halves<T> x = place.read(op.forward.unnormed);
      const float scale = place.norm_scale(x, op.forward.eps);
      const Halves<T> normalised = x * scale;
      if (place.head < op.forward.heads.query) {
        d_q_weight += gradient * normalised;
      } else if (place.has_work) {
        d_k_weight += gradient * normalised;
      }
      gradient = gradient * place.read_gain(op.forward);
      gradient += normalised * -place.head_mean(gradient * normalised);
      gradient = gradient * scale;
    }
    place.write(op.d_qkv, gradient);
    if (!present(op.amax) || !place.has_work) return;
    see(gradient);
    // The values' gradients count too, so each key head looks at its own.
    const Heads& heads = op.forward.heads;
    if (place.head >= heads.query)
      see(Place<T>{place.token, place.head + static_cast<int>(heads.key_value), place.size, true}.read(op.d_qkv));
  });
  amax.raise_by_warp();
  if constexpr (kNormed) totals.leave_part({d_q_weight.low, d_q_weight.high, d_k_weight.low, d_k_weight.high});
}

// Turns only the start of each head. Its pairs may lie any distance apart, so a thread has a single one, in each of a
// batch of heads.
__global__ void __launch_bounds__(kThreads) turn_part_kernel(const Rope op, const Tensor matrix, float direction) {
  await_earlier_kernels();
  const int half = static_cast<int>(op.angles.cols) / 2;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int token = index / half;
  if (token >= matrix.rows) return;
  const float* angle = element<float>(op.angles, int_at(op.rows.positions, token), index % half);
  const float cosine = angle[0];
  const float sine = direction * angle[half];
  const auto low_of = [&](int head) { return token * matrix.cols + head * op.heads.size + index % half; };
  const int first = blockIdx.y * kBatch;
  for_batches(
      first, min(first + kBatch, static_cast<int>(op.heads.query + op.heads.key_value)), 1,
      [&](int head) {
        return Floats<2>{load_one(matrix.address, matrix.dtype, low_of(head)),
                         load_one(matrix.address, matrix.dtype, low_of(head) + half)};
      },
      [&](int head, Floats<2> pair) {
        store_one(matrix.address, matrix.dtype, low_of(head), pair[0] * cosine - pair[1] * sine);
        store_one(matrix.address, matrix.dtype, low_of(head) + half, pair[1] * cosine + pair[0] * sine);
      });
}

void turn_part(Stream& stream, const Rope& op, const Tensor& matrix, float direction) {
  const int64_t pairs = matrix.rows * (op.angles.cols / 2);
  if (pairs > INT32_MAX - kThreads) unsupported("rotary embedding for a token count of", matrix.rows);
  const dim3 grid(ceil_div(pairs, kThreads), ceil_div(op.heads.query + op.heads.key_value, kBatch));
  stream.launch_early("turn_part", turn_part_kernel, {grid, kThreads}, op, matrix, direction);
}

ColumnGrid grid_for(DType dtype, int64_t tokens, int64_t head_size, bool with_sums) {
  // A warp's tokens come one after another, each behind a chain of loads, so it takes several only to save on sums.
  const RowBlocks along_y = with_sums ? RowBlocks{4 * kWarps, 2048} : RowBlocks{kWarps};
  const unsigned lanes = std::bit_ceil<uint64_t>(std::min<int64_t>(head_size / 2 / pack_size(dtype), kWarp));
  return {dtype, tokens, head_size / 2, dim3(lanes, kThreads / lanes), along_y};
}

ColumnGrid checked_grid_for(const Tensor& qkv, const Heads& heads, bool with_sums) {
  if (heads.size > kLargestHead || heads.size % (2 * kWidthMultiple) != 0) {
    unsupported("rotary embedding for heads of size", heads.size);
  }
  return grid_for(qkv.dtype, qkv.rows, heads.size, with_sums);
}

// Calls `use(T{}, std::bool_constant<staged>{})`.
template <class Use>
void with_variant(const Rope& op, const Tensor& matrix, Use use) {
  with_element_type(matrix, {op.q_weight, op.k_weight, op.unnormed}, [&](auto element) {
    can_stage_angles(op) ? use(element, std::true_type{}) : use(element, std::false_type{});
  });
}

}  // namespace

void rope(Stream& stream, const Rope& op) {
  if (turns_a_part(op.angles, op.heads)) {
    Rope norm = op;
    norm.angles = {};
    if (op.q_weight) rope(stream, norm);
    return turn_part(stream, op, op.qkv, 1);
  }
  const ColumnGrid grid = checked_grid_for(op.qkv, op.heads, /*with_sums=*/false);
  with_variant(op, op.qkv, [&]<class T, class Staged>(T, Staged) {
    stream.launch_early("rope",
                        op.q_weight ? rope_kernel<T, true, Staged::value> : rope_kernel<T, false, Staged::value>,
                        grid.shape(), op);
  });
}

void rope_backward(Stream& stream, const RopeBackward& op) {
  if (turns_a_part(op.forward.angles, op.forward.heads)) {
    turn_part(stream, op.forward, op.d_qkv, -1);
    RopeBackward rest = op;
    rest.forward.angles = {};
    if (op.forward.q_weight || op.amax) rope_backward(stream, rest);
    return;
  }
  const ColumnGrid grid = checked_grid_for(op.d_qkv, op.forward.heads, static_cast<bool>(op.forward.q_weight));
  with_variant(op.forward, op.d_qkv, [&]<class T, class Staged>(T, Staged) {
    if (!op.forward.q_weight)
      return stream.launch_early("rope_backward", rope_backward_kernel<T, false, Staged::value>, grid.shape(), op, {});
    const int64_t half = op.forward.heads.size / 2;
    float* d_q = op.d_q_weight.data<float>();
    float* d_k = op.d_k_weight.data<float>();
    const auto high = [&](float* low) { return low != nullptr ? low + half : nullptr; };
    const auto totals = ColumnSums::put_off(stream, grid, {d_q, high(d_q), d_k, high(d_k)}, half, op.accumulate);
    stream.launch_early("rope_backward", rope_backward_kernel<T, true, Staged::value>, grid.shape(kTotals), op, totals);
  });
}

ScratchSize rotary_scratch(const Workload& workload) {
  return grid_for(workload.dtype, workload.tokens, workload.heads.size, /*with_sums=*/true).scratch(kTotals);
}

}  // namespace trainer::cuda
