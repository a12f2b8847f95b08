// A small case for each operation, with its optional parts present and sizes that fill no tile evenly.
#include <cmath>

#include "base/arithmetic.h"
#include "doctor/expert_cases.h"
#include "doctor/trial.h"
#include "kernels/algebra.h"
#include "kernels/decoding.h"
#include "kernels/distillation.h"
#include "kernels/family_operations.h"
#include "kernels/fp8.h"
#include "kernels/low_rank.h"
#include "kernels/nf4.h"
#include "kernels/objectives.h"
#include "kernels/preference.h"

namespace trainer {
namespace {

using namespace expert_cases;

constexpr int32_t kFirstRow = 70;
constexpr int32_t kTokens = kFirstRow + 13;
constexpr int64_t kWidth = 200;  // enough for a CPU to make more than one task of the tokens
constexpr int64_t kFfnWidth = 264;
constexpr int32_t kVocab = 75;
constexpr int64_t kColumns = 80;  // of the logits
constexpr int64_t kElements = 4 * kNormBlock + 1000;
constexpr int64_t kOutputs = 11;      // of an MLP, which pads them to 16
constexpr int64_t kTurningPart = 24;  // of a head
constexpr int64_t kWindow = 21;
constexpr float kSoftCap = 3;
constexpr NormKind kNorms[] = {NormKind::kLayer, NormKind::kRms, NormKind::kNone};
constexpr Activation kActivations[] = {Activation::kGelu, Activation::kSwiGlu,  Activation::kRelu,
                                       Activation::kTanh, Activation::kSigmoid, Activation::kGeGlu};
constexpr Likelihood kLikelihoods[] = {Likelihood::kSoftmax, Likelihood::kSigmoid, Likelihood::kGaussian};

Heads heads_of(int64_t size) { return {.query = 2, .key_value = 1, .size = size}; }
float scale_of(const Heads& heads) { return 4 / std::sqrt(static_cast<float>(heads.size)); }
// The smallest heads and the largest have a window and a soft cap. Those between are left as most models have them.
bool is_like_gemma(const Trial& t, int64_t size) {
  return size == t.head_sizes().front() || size == t.head_sizes().back();
}

template <class Index>
Tensor for_each_token(Trial& t, const Index& index) {
  std::vector<int32_t> values(kTokens);
  for (int32_t token = 0; token < kTokens; ++token) values[token] = index(token);
  return t.indices(values);
}

Tensor places(Trial& t) {
  return for_each_token(t, [](int32_t token) { return token; });
}
Tensor positions(Trial& t) {
  return for_each_token(t, [](int32_t token) { return token % kFirstRow; });
}
Tensor row_numbers(Trial& t) {
  return for_each_token(t, [](int32_t token) { return token / kFirstRow; });
}
Tensor ids(Trial& t) {
  return for_each_token(t, [](int32_t token) { return token / 2; });
}
Tensor targets(Trial& t) {
  return for_each_token(t, [](int32_t token) { return token % 9 == 0 ? kNoTarget : token * 7 % kVocab; });
}
Rows rows(Trial& t) { return {t.indices({0, kFirstRow, kTokens}), positions(t), kFirstRow}; }

void embed(Trial& t) {
  t->embed({t.output(kTokens, kWidth), ids(t), t.random(kColumns, kWidth), t.random(kFirstRow, kWidth), rows(t)});
}

void embed_backward(Trial& t) {
  std::vector<int32_t> starts;
  for (int32_t token = 0; token < kTokens; token += 2) starts.push_back(token);
  starts.push_back(kTokens);
  t->embed_backward({.d_out = t.random(kTokens, kWidth),
                     .ids = ids(t),
                     .groups = {places(t), t.indices(starts)},
                     .rows = rows(t),
                     .d_table = t.output_f32(kColumns, kWidth),
                     .d_position_table = t.output_f32(kFirstRow, kWidth)});
}

void linear(Trial& t) {
  t->linear({t.output(kTokens, kFfnWidth), t.random(kTokens, kWidth), t.random(kFfnWidth, kWidth),
             t.random(kFfnWidth, 1), t.random(kTokens, kFfnWidth)});
}

void linear_backward(Trial& t) {
  t->linear_backward({t.output(kTokens, kWidth), t.random(kTokens, kFfnWidth), t.random(kTokens, kWidth),
                      t.random(kFfnWidth, kWidth), t.result(t.random_f32(kFfnWidth, kWidth)), t.output_f32(kFfnWidth),
                      /*accumulate=*/true});
}

// The three products of a linear layer. Their operands are exact in both formats, so that the CPU needs no fp8.
void fp8(Trial& t) {
  const auto operand = [&](int64_t rows, int64_t cols, float unit) {
    std::vector<float> values(rows * cols);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = unit * (static_cast<float>(random_bits(rows * cols, i) % 15) - 7);
    return t.filled(t.dtype(), rows, cols, values);
  };
  constexpr int64_t kInputs = 144;
  const Linear forward{t.output(kTokens, kColumns), operand(kTokens, kInputs, 4), operand(kColumns, kInputs, 0x1p-10F),
                       t.random(kColumns, 1)};
  const LinearBackward backward{t.output(kTokens, kInputs), operand(kTokens, kColumns, 0x1p-20F), forward.x,
                                forward.weight, t.output_f32(kColumns, kInputs)};
  if (!t->info().multiplies_fp8) {
    t->linear(forward);
    return t->linear_backward(backward);
  }

  const auto cast = [&](const Tensor& x, DType format) {
    const CastToFp8 op{t.zeros(format, x.rows, x.cols), t.zeros(format, x.cols, round_up(x.rows, kFp8Multiple)),
                       t.zeros(DType::kF32, 1), x, t.zeros(DType::kF32, 1)};
    t->fp8().raise_amax(op.amax, x);
    t->fp8().cast(op);
    return std::pair<Fp8Matrix, Fp8Matrix>{{op.out, op.scale}, {op.transposed, op.scale}};
  };
  const auto [x, x_transposed] = cast(forward.x, DType::kE4M3);
  const auto [weight, weight_transposed] = cast(forward.weight, DType::kE4M3);
  const auto [d_out, d_out_transposed] = cast(backward.d_out, DType::kE5M2);
  t->fp8().multiply({.out = forward.out, .left = x, .right = weight, .bias = forward.bias, .accumulates_fast = true});
  t->fp8().multiply({backward.d_x, d_out, weight_transposed});
  t->fp8().multiply({backward.d_weight, d_out_transposed, x_transposed});
}

AddNorm normalise(Trial& t, NormKind kind) {
  const bool has_norm = kind != NormKind::kNone;
  const AddNorm op{.kind = kind,
                   .eps = 1e-5F,
                   .out = t.output(kTokens, kWidth),
                   .sum = t.output(kTokens, kWidth),
                   .moments = has_norm ? t.output_f32(kTokens, 2) : Tensor(),
                   .stream = t.random(kTokens, kWidth),
                   .branch = t.random(kTokens, kWidth),
                   .dropout = {0.25F, 1, places(t)},
                   .weight = has_norm ? t.random(kWidth, 1) : Tensor(),
                   .bias = kind == NormKind::kLayer ? t.random(kWidth, 1) : Tensor(),
                   .branch_scale = 0.75F,
                   .weight_offset = 1};
  t->add_norm(op);
  return op;
}

void add_norm(Trial& t) {
  for (const NormKind kind : kNorms) normalise(t, kind);
}

void add_norm_backward(Trial& t) {
  for (const NormKind kind : kNorms) {
    const AddNorm forward = normalise(t, kind);
    t->add_norm_backward({.kind = kind,
                          .d_stream = t.result(t.random(kTokens, kWidth)),
                          .d_branch = t.output(kTokens, kWidth),
                          .d_out = t.random(kTokens, kWidth),
                          .sum = forward.sum,
                          .moments = forward.moments,
                          .dropout = forward.dropout,
                          .weight = forward.weight,
                          .d_weight = forward.weight ? t.output_f32(kWidth) : Tensor(),
                          .d_bias = forward.bias ? t.output_f32(kWidth) : Tensor(),
                          .d_branch_bias = t.output_f32(kWidth),
                          .branch_scale = forward.branch_scale,
                          .weight_offset = forward.weight_offset});
  }
}

int64_t inputs_of(Activation kind) { return is_gated(kind) ? 2 * kFfnWidth : kFfnWidth; }

void activate(Trial& t) {
  for (const Activation kind : kActivations)
    t->activate({kind, t.output(kTokens, kFfnWidth), t.random(kTokens, inputs_of(kind), -4, 4)});
}

void activate_backward(Trial& t) {
  for (const Activation kind : kActivations) {
    const int64_t inputs = inputs_of(kind);
    t->activate_backward({kind, t.output(kTokens, inputs), t.random(kTokens, kFfnWidth),
                          t.random(kTokens, inputs, -4, 4), t.output_f32(inputs)});
  }
}

// Enough tokens for Hopper's own product, where that experiment is on.
constexpr int32_t kFusedTokens = 2 * kTokens;

void linear_activate(Trial& t) {
  for (const Activation kind : {Activation::kGelu, Activation::kSwiGlu}) {
    const int64_t inputs = inputs_of(kind);
    const Tensor hidden = t.output(kFusedTokens, inputs);
    t->linear_activate({hidden, t.random(kFusedTokens, kWidth), t.random(inputs, kWidth), t.random(inputs, 1)},
                       {kind, t.output(kFusedTokens, kFfnWidth), hidden});
  }
}

void linear_activate_backward(Trial& t) {
  for (const Activation kind : {Activation::kGelu, Activation::kSwiGlu}) {
    const int64_t inputs = inputs_of(kind);
    const Tensor d_activated = t.zeros(t.dtype(), kFusedTokens, kFfnWidth);
    const LinearBackward of_linear{d_activated, t.random(kFusedTokens, kWidth), t.random(kFusedTokens, kFfnWidth),
                                   t.random(kWidth, kFfnWidth), t.output_f32(kWidth, kFfnWidth)};
    t->linear_activate_backward(of_linear, {kind, t.output(kFusedTokens, inputs), d_activated,
                                            t.random(kFusedTokens, inputs, -4, 4), t.output_f32(inputs)});
  }
}

// Of each head, `turning` elements.
Rope rope_heads(Trial& t, int64_t size, int64_t turning) {
  const Heads heads = heads_of(size);
  const Rope op{t.result(t.random(kTokens, heads.qkv_width())),
                heads,
                rows(t),
                t.random_f32(kFirstRow, turning),
                t.random(size, 1),
                t.random(size, 1),
                1e-5F,
                t.output(kTokens, heads.rotated_width()),
                /*weight_offset=*/0.5F};
  t->rope(op);
  return op;
}

void rope(Trial& t) {
  for (const int64_t size : t.head_sizes()) rope_heads(t, size, size);
  rope_heads(t, t.head_sizes().front(), kTurningPart);
}

void rope_backward(Trial& t) {
  const auto run = [&](int64_t size, int64_t turning) {
    const Rope op = rope_heads(t, size, turning);
    t->rope_backward({op, t.result(t.random(kTokens, op.qkv.cols)), t.output_f32(size), t.output_f32(size)});
  };
  for (const int64_t size : t.head_sizes()) run(size, size);
  run(t.head_sizes().front(), kTurningPart);
}

Attention attend(Trial& t, int64_t size) {
  const Heads heads = heads_of(size);
  Attention op{t.output(kTokens, heads.out_width()),
               t.zeros(DType::kF32, kTokens, heads.query),
               t.random(kTokens, heads.qkv_width()),
               heads,
               rows(t),
               scale_of(heads)};
  if (is_like_gemma(t, size)) {
    op.window = kWindow;
    op.soft_cap = kSoftCap;
  }
  t->attention(op);
  return op;
}

void attention(Trial& t) {
  for (const int64_t size : t.head_sizes()) attend(t, size);
}

void attention_backward(Trial& t) {
  for (const int64_t size : t.head_sizes()) {
    const Attention op = attend(t, size);
    t->attention_backward({op, t.output(kTokens, op.qkv.cols), t.random(kTokens, op.out.cols),
                           t.random_f32(kFirstRow, size), t.output_f32(op.qkv.cols)});
  }
}

CrossEntropy loss_of_logits(Trial& t, const Tensor& loss) {
  return {.loss = loss,
          .logits = t.result(t.random(kTokens, kColumns, -4, 4)),
          .targets = targets(t),
          .vocab = kVocab,
          .smoothing = 0.1F,
          .z_loss = 0.01F,
          .gradient_scale = 1};
}

void cross_entropy(Trial& t) { t->cross_entropy(loss_of_logits(t, t.output_sum())); }

SplitCrossEntropy take_stats(Trial& t, const Tensor& loss) {
  const SplitCrossEntropy op{.part = loss_of_logits(t, loss), .stats = t.output_f32(1, int64_t{4} * kTokens)};
  t->softmax_stats(op);
  return op;
}

void softmax_stats(Trial& t) { take_stats(t, {}); }
void split_cross_entropy(Trial& t) { t->split_cross_entropy(take_stats(t, t.output_sum())); }
void add_parts(Trial& t) { t->add_parts(t.output(kTokens, kWidth), t.random(3, kTokens * kWidth)); }
void add_squares(Trial& t) { t->add_squares(t.output_sum(), t.random_f32(kElements, 1)); }

void update(Trial& t) {
  for (const UpdateRule rule : {UpdateRule::kAdamW, UpdateRule::kSgd, UpdateRule::kMomentum}) {
    const auto state = [&](float low) { return t.result(t.random_f32(kElements, 1, low)); };
    const bool steps = rule != UpdateRule::kMomentum;
    const Update op{.rule = rule,
                    .weights = state(-1),
                    .rounded = steps && t.dtype() == DType::kBf16 ? t.zeros(DType::kBf16, kElements) : Tensor(),
                    .gradient = state(-1),
                    .first_moment = state(-1),
                    .second_moment = rule == UpdateRule::kAdamW ? state(0.5F) : Tensor(),
                    .average = steps ? state(-1) : Tensor(),
                    .squared_norm = t.new_sum(),
                    .clip_norm = 20,
                    .lr = 0.5F,
                    .weight_decay = 0.25F,
                    .beta1 = 0.5F,
                    .beta2 = 0.75F,
                    .eps = 1e-8F,
                    .correction1 = 0.5F,
                    .correction2 = 0.25F,
                    .average_rate = 0.5F};
    t.result(op.rounded ? op.rounded : op.weights);
    t->add_squares(op.squared_norm, op.gradient);
    t->update(op);
  }
}

void add_fixed_point(Trial& t) {
  t->add_fixed_point({t.result(t.zeros(DType::kI64, kElements)), t.random_f32(kElements, 1), /*limit=*/2, t.new_sum()});
}

void add_hash(Trial& t) { t->add_hash({t.result(t.zeros(DType::kI64, 1)), t.random_f32(kElements, 1), /*first=*/8}); }

void convert(Trial& t) {
  const Tensor values = t.random_f32(kElements, 1);
  t->convert(t.result(t.zeros(DType::kBf16, kElements)), values);
  const Tensor fixed = t.zeros(DType::kI64, kElements);
  t->add_fixed_point({fixed, values, /*limit=*/2, t.new_sum()});
  t->convert(t.output_f32(kElements), fixed);
}

AppendToCache empty_cache(Trial& t, int64_t size) {
  const Heads heads = heads_of(size);
  const int64_t context = is_like_gemma(t, size) ? kWindow : kFirstRow;
  const auto half = [&] { return t.output(2 * heads.key_value * context, size); };
  return {.cache = {half(), half(), context},
          .qkv = t.random(kTokens, heads.qkv_width()),
          .heads = heads,
          .slots = row_numbers(t),
          .positions = positions(t),
          .prompts = rows(t)};
}

void append_to_cache(Trial& t) {
  const int64_t size = t.head_sizes().front();
  AppendToCache op = empty_cache(t, size);
  op.angles = t.random_f32(kFirstRow, size);
  op.q_weight = t.random(size, 1);
  op.k_weight = t.random(size, 1);
  op.eps = 1e-5F;
  t.result(op.qkv);
  t->decoding().append_to_cache(op);
}

void cached_attention(Trial& t) {
  for (const int64_t size : t.head_sizes()) {
    const AppendToCache op = empty_cache(t, size);
    t->decoding().append_to_cache(op);
    t->decoding().cached_attention({t.output(kTokens, op.heads.out_width()), op.qkv, op.heads, op.cache, op.slots,
                                    op.positions, kFirstRow, scale_of(op.heads),
                                    is_like_gemma(t, size) ? kSoftCap : 0});
  }
}

void draw_tokens(Trial& t) {
  constexpr int64_t kDraws = 8;
  t->decoding().draw_tokens({.ids = t.result(t.zeros(DType::kI32, kDraws)),
                             .logits = t.random(kDraws, kColumns, -4, 4),
                             .vocab = kVocab,
                             .sampling = {.temperature = 0.75F, .top_k = 20, .top_p = 0.9F},
                             .key = 1,
                             .places = places(t).head(kDraws)});
}

// Once as it is, and once as a recording.
void advance_sequences(Trial& t) {
  const AdvanceSequences op{.ids = t.indices({3, 40, 7, 9}),
                            .positions = t.result(t.indices({5, 6, 7, 0})),
                            .left = t.result(t.indices({9, 9, 2, 0})),
                            .counts = t.result(t.zeros(DType::kI32, 4)),
                            .drawn = t.result(t.zeros(DType::kI32, 4, 2)),
                            .stops = t.indices({0, AdvanceSequences::bit_of(40)})};
  const Decoding::Work work = [&] { t->decoding().advance_sequences(op); };
  work();
  t->decoding().record(work)();
}

void multiply(Trial& t) {
  for (const int64_t batch : {1, 2}) {
    t->algebra().multiply({.out = t.output(batch * kWidth, kColumns).head(kWidth),
                           .left = t.random(batch * kFfnWidth, kWidth).head(kFfnWidth),
                           .transpose_left = true,
                           .right = t.random(batch * kFfnWidth, kColumns).head(kFfnWidth),
                           .batch = batch});
  }
}

void multiply_thin(Trial& t) {
  constexpr int64_t kRank = 8;
  const Block low = Block(t.random(kTokens, 3 * kRank)).columns(kRank, kRank);
  const Block wide = Block(t.random(kTokens, kFfnWidth)).columns(kFfnWidth - kWidth, kWidth);
  const Block up(t.random(kWidth, kRank));
  t->algebra().multiply_thin({.out = Block(t.output(kTokens, kRank)), .left = wide, .right = up, .factor = 1.5F});
  t->algebra().multiply_thin({.out = Block(t.result(t.random(kTokens, kFfnWidth))).columns(kRank, kWidth),
                              .left = low,
                              .right = up.transposed(),
                              .accumulate = true});
  t->algebra().multiply_thin({.out = Block(t.result(t.random_f32(kWidth, kRank))),
                              .left = wide.transposed(),
                              .right = low,
                              .accumulate = true});
}

void drop(Trial& t) {
  for (const bool accumulate : {false, true}) {
    t->algebra().drop({.out = t.result(t.random(kTokens, kWidth)),
                       .x = t.random(kTokens, kWidth),
                       .dropout = {0.25F, 1, places(t)},
                       .first_column = kWidth,
                       .accumulate = accumulate});
  }
}

void combine(Trial& t) {
  t->algebra().combine({t.output(kElements, 1), 2, t.random(kElements, 1), -3, t.random(kElements, 1)});
}

void copy_block(Trial& t) {
  t->algebra().copy_block(
      {Block(t.output(kWidth, kTokens)), Block(t.random_f32(kTokens, kWidth)).transposed(), /*factor=*/3});
}

void add_products(Trial& t) {
  t->algebra().add_products(t.output_sum(), t.random(kElements, 1, 0), t.random(kElements, 1, 0));
}

void expand_nf4(Trial& t) {
  for (const int64_t group : {8, 64}) {
    const int64_t size = round_up(kElements, group);
    std::vector<int32_t> codes(size / kNf4CodesPerWord);
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<int32_t>(random_bits(group, i));
    t->algebra().expand_nf4({t.output(size, 1), t.indices(codes), t.random_f32(size / group, 1)});
  }
}

void example_loss(Trial& t) {
  for (const Likelihood kind : kLikelihoods) {
    t->objectives().example_loss({.kind = kind,
                                  .loss = t.output_sum(),
                                  .outputs = t.result(t.random_f32(kTokens, 16, -4, 4)),
                                  .answers = t.random_f32(kTokens, kOutputs, 0),
                                  .gradient_scale = 1});
  }
}

void hessian_product(Trial& t) {
  for (const Likelihood kind : kLikelihoods) {
    t->objectives().hessian_product(
        {kind, t.output_f32(kTokens, 16), t.random_f32(kTokens, 16), t.random_f32(kTokens, 16), kOutputs});
  }
}

void mask_targets(Trial& t) { t->objectives().mask_targets({t.result(ids(t)), targets(t)}); }
void log_probabilities(Trial& t) {
  t->objectives().log_probabilities({t.output_f32(kTokens), take_stats(t, {}).stats});
}

void token_accuracy(Trial& t) {
  // Among so few logits, the largest is often the target's.
  const CrossEntropy op{
      .loss = {}, .logits = t.random(kTokens, 8), .targets = t.indices(std::vector<int32_t>(kTokens, 1)), .vocab = 3};
  t->objectives().token_accuracy({t.output_sum(), {.part = op, .stats = {}}});
}

void policy_loss(Trial& t) {
  t->objectives().policy_loss({.token_weights = t.output_f32(kTokens),
                               .stats = take_stats(t, {}).stats,
                               .advantages = t.random_f32(kTokens, 2, 0.5F),
                               .old = t.random_f32(kTokens, 1, -8, -4),
                               .reference = t.random_f32(kTokens, 1, -8, -4),
                               .clip_low = 0.2F,
                               .clip_high = 0.2F,
                               .beta = 1e-3F,
                               .loss = t.output_sum(),
                               .divergence = t.output_sum(),
                               .clipped = t.output_sum()});
}

// Two pairs.
Tensor answer_starts(Trial& t) { return t.indices({0, 1, 40, 47, kTokens}); }

void answer_sums(Trial& t) {
  t->objectives().answer_sums({t.output_f32(4), t.random_f32(kTokens, 1, -8, -4), answer_starts(t)});
}

void preference_loss(Trial& t) {
  for (const PairLoss kind : {PairLoss::kSigmoid, PairLoss::kSigmoidNorm, PairLoss::kIpo}) {
    t->objectives().preference_loss(
        {.kind = kind,
         .token_weights = t.output_f32(kTokens),
         .sums = t.filled(DType::kF32, 2, 2, {-3, -50, -12, -40}),
         .reference = t.filled(DType::kF32, 2, 2, {-4, -48, -10, -44}),
         .starts = answer_starts(t),
         .beta = 0.25F,
         .chosen_weight = 0.5F,
         .totals = {t.output_sum(), t.output_sum(), t.output_sum(), t.output_sum(), t.output_sum(), t.output_sum()}});
  }
}

void distillation_loss(Trial& t) {
  const auto with_stats = [&](SplitCrossEntropy op) {
    op.stats = t.zeros(DType::kF32, 1, 4 * int64_t{kTokens});
    t->softmax_stats(op);
    return op;
  };
  const CrossEntropy student{.loss = {},
                             .logits = t.result(t.random(kTokens, kColumns, -4, 4)),
                             .targets = targets(t),
                             .vocab = kVocab,
                             .gradient_scale = 0.5F};
  CrossEntropy teacher = student;
  teacher.logits = t.random(kTokens, kColumns, -4, 4);
  teacher.vocab = kVocab - 6;
  t->objectives().distillation_loss({.student = with_stats({.part = student, .stats = {}, .logit_scale = 0.5F}),
                                     .teacher = with_stats({.part = teacher, .stats = {}, .logit_scale = 0.5F}),
                                     .plain_stats = with_stats({.part = student, .stats = {}}).stats,
                                     .ce_weight = 0.25F,
                                     .loss = t.output_sum(),
                                     .divergence = t.output_sum(),
                                     .cross_entropy = t.output_sum()});
}

void soft_cap(Trial& t) {
  t->family_operations().soft_cap({t.output(kTokens, kColumns), t.random(kTokens, kColumns, -8, 8), 3});
}

void soft_cap_backward(Trial& t) {
  t->family_operations().soft_cap_backward(
      {t.result(t.random(kTokens, kColumns)), t.random(kTokens, kColumns, -8, 8), 3});
}

// The second of two parts.
NormAcrossHeads heads_to_norm(Trial& t) {
  const Heads heads = heads_of(t.head_sizes().front());
  return {.qkv = t.random(kTokens, heads.qkv_width()),
          .heads = heads,
          .index = 1,
          .squares = t.random_f32(2, 2 * kTokens, 8, 16),
          .weight = t.random(heads.rotated_width(), 1),
          .eps = 1e-5F,
          .unnormed = t.random(kTokens, heads.rotated_width())};
}

void sum_across_heads(Trial& t) {
  const NormAcrossHeads op = heads_to_norm(t);
  t.result(op.squares);
  t->family_operations().sum_across_heads(op);
}

void norm_across_heads(Trial& t) {
  const NormAcrossHeads op = heads_to_norm(t);
  t.result(op.qkv);
  t.result(op.unnormed);
  t->family_operations().norm_across_heads(op);
}

void sum_across_heads_backward(Trial& t) {
  const NormAcrossHeads op = heads_to_norm(t);
  t->family_operations().sum_across_heads_backward({op, op.qkv, t.output_f32(2, 2 * kTokens)});
}

void norm_across_heads_backward(Trial& t) {
  const NormAcrossHeads op = heads_to_norm(t);
  t->family_operations().norm_across_heads_backward(
      {op, t.result(op.qkv), t.random_f32(2, 2 * kTokens, -8, 8), t.output_f32(op.weight.rows)});
}

#define CASE(operation) (KernelCase{#operation, operation})
constexpr KernelCase kCases[] = {CASE(embed),
                                 CASE(embed_backward),
                                 CASE(linear),
                                 CASE(linear_backward),
                                 CASE(add_norm),
                                 CASE(add_norm_backward),
                                 CASE(activate),
                                 CASE(activate_backward),
                                 CASE(linear_activate),
                                 CASE(linear_activate_backward),
                                 CASE(rope),
                                 CASE(rope_backward),
                                 CASE(attention),
                                 CASE(attention_backward),
                                 CASE(soft_cap),
                                 CASE(soft_cap_backward),
                                 CASE(sum_across_heads),
                                 CASE(norm_across_heads),
                                 CASE(sum_across_heads_backward),
                                 CASE(norm_across_heads_backward),
                                 CASE(cross_entropy),
                                 CASE(softmax_stats),
                                 CASE(split_cross_entropy),
                                 CASE(add_parts),
                                 CASE(add_squares),
                                 CASE(update),
                                 CASE(add_fixed_point),
                                 CASE(add_hash),
                                 CASE(convert),
                                 CASE(append_to_cache),
                                 CASE(cached_attention),
                                 CASE(draw_tokens),
                                 CASE(advance_sequences),
                                 CASE(route),
                                 CASE(route_backward),
                                 CASE(grouped_product),
                                 CASE(grouped_gradient),
                                 CASE(weighted_swiglu),
                                 CASE(weighted_swiglu_backward),
                                 CASE(sum_choices),
                                 CASE(multiply),
                                 CASE(multiply_thin),
                                 CASE(drop),
                                 CASE(combine),
                                 CASE(copy_block),
                                 CASE(add_products),
                                 CASE(expand_nf4),
                                 CASE(example_loss),
                                 CASE(hessian_product),
                                 CASE(mask_targets),
                                 CASE(log_probabilities),
                                 CASE(token_accuracy),
                                 CASE(policy_loss),
                                 CASE(answer_sums),
                                 CASE(preference_loss),
                                 CASE(distillation_loss),
                                 {"fp8", fp8, /*needs_fp8=*/true}};

}  // namespace

std::span<const KernelCase> kernel_cases() { return kCases; }

Workload workload_of_cases(DType dtype, int64_t head_size) {
  return {dtype, kFusedTokens, kWidth, kFfnWidth, kColumns, heads_of(head_size)};
}

}  // namespace trainer
