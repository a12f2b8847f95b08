// Token and position embeddings. In the backward pass, each row of a table has one writer.
#include <algorithm>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

void embed(const Team& team, const Embed& op) {
  const int64_t width = op.out.cols;
  team.for_rows(op.out.rows, width, [&](int64_t token) HWY_ATTR {
    float* out = row_of(op.out, token);
    const int32_t row = op.ids.data<int32_t>()[token] - op.first_id;
    row >= 0 && row < op.table.rows ? std::copy_n(row_of(op.table, row), width, out) : std::fill_n(out, width, 0.0F);
    if (op.position_table) add_to(out, row_of(op.position_table, op.rows.positions.data<int32_t>()[token]), width);
  });
}

void clear(const Team& team, const Tensor& table) {
  team.for_pieces(table.size(), kTaskElements,
                  [&](int64_t first, int64_t length) { std::fill_n(table.data<float>() + first, length, 0.0F); });
}

void add_token_gradients(const Team& team, const EmbedBackward& op) {
  const int32_t* order = op.groups.order.data<int32_t>();
  const int32_t* starts = op.groups.starts.data<int32_t>();
  team.for_rows(op.groups.count(), ceil_div(op.d_out.size(), op.groups.count()), [&](int64_t group) HWY_ATTR {
    const int32_t id = op.ids.data<int32_t>()[order[starts[group]]];
    if (id == op.frozen_id || id < op.first_id || id - op.first_id >= op.d_table.rows) return;
    float* total = row_of(op.d_table, id - op.first_id);
    for (int32_t i = starts[group]; i < starts[group + 1]; ++i)
      add_to(total, row_of(op.d_out, order[i]), op.d_out.cols);
  });
}

void add_position_gradients(const Team& team, const EmbedBackward& op) {
  const int32_t* starts = op.rows.starts.data<int32_t>();
  team.for_rows(op.rows.longest, ceil_div(op.d_out.size(), op.rows.longest), [&](int64_t position) HWY_ATTR {
    float* total = row_of(op.d_position_table, position);
    for (int64_t row = 0; row < op.rows.count(); ++row) {
      const int64_t token = starts[row] + position;
      if (token < starts[row + 1]) add_to(total, row_of(op.d_out, token), op.d_out.cols);
    }
  });
}

void embed_backward(const Team& team, const EmbedBackward& op) {
  if (!op.accumulate_table) clear(team, op.d_table);
  add_token_gradients(team, op);
  if (!op.d_position_table) return;
  if (!op.accumulate_positions) clear(team, op.d_position_table);
  add_position_gradients(team, op);
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

TRAINER_DISPATCH(embed, Embed)
TRAINER_DISPATCH(embed_backward, EmbedBackward)

}  // namespace trainer::cpu
#endif
