// Shapes at which a GPU shares one sum among many blocks, or a row no longer fits on the chip.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "tests/kernels/rig.h"
#include "tests/support/catch.h"

namespace trainer::test {
namespace {

void expect_total(const Rig& rig, const std::string& name, const WeightGradient& actual, const Matrix& expected) {
  rig.expect(name, actual.tensor, expected + actual.before);
}

Indices short_rows(int64_t count) {
  Indices lengths(count);
  for (int64_t row = 0; row < count; ++row) lengths[row] = static_cast<int32_t>(1 + row * 5 % 11);
  return lengths;
}

TEST_CASE("one id fills most of a micro-batch of many rows", "[embedding][large]") {
  const bool accumulate = GENERATE(false, true);
  on_device([&](Rig& rig) {
    const Indices lengths = short_rows(400);
    Workload workload = workload_of(lengths);
    const auto tokens = static_cast<int32_t>(workload.tokens);
    // Runs of ids that start and end before, on and after multiples of 64.
    const Indices starts{0, 3, 64, 128, 193, 255, 257, 2200, 2201, tokens};
    workload.width = 24;
    workload.vocab = 2 * std::ssize(starts);
    rig.reserve(workload);
    Indices ids(tokens);
    for (int32_t run = 0; run + 1 < std::ssize(starts); ++run) std::fill(ids.begin() + starts[run], ids.end(), 2 * run);
    Indices order(tokens);
    std::iota(order.begin(), order.end(), 0);

    const Matrix d_out = rig.random(tokens, workload.width);
    const WeightGradient words = rig.weight_gradient(workload.vocab, workload.width, accumulate);
    const WeightGradient places = rig.weight_gradient(std::ranges::max(lengths), workload.width, accumulate);
    rig->embed_backward({rig.input(d_out), rig.input(ids), TokenGroups{rig.input(order), rig.input(starts)},
                         rig.rows(lengths), words.tensor, accumulate, places.tensor, accumulate});
    expect_total(rig, "d_table", words, reference::scatter(d_out, ids, workload.vocab));
    expect_total(rig, "d_position_table", places,
                 reference::scatter(d_out, positions_in(lengths), std::ranges::max(lengths)));
  });
}

TEST_CASE("norms of very wide rows, and of very many", "[norm][large]") {
  const Workload workload = GENERATE(Workload{.tokens = 2, .width = 16384}, Workload{.tokens = 35, .width = 8200},
                                     Workload{.tokens = 3, .width = 6144}, Workload{.tokens = 12500, .width = 8});
  CAPTURE(workload.tokens, workload.width);
  on_device([&](Rig& rig) {
    rig.reserve(workload);
    const auto activation = [&] { return rig.random(workload.tokens, workload.width); };
    const auto output = [&] { return rig.output(workload.tokens, workload.width); };
    const auto total = [&] { return rig.weight_gradient(workload.width, 1, true); };
    const reference::Norm norm{NormKind::kLayer, 1e-3F};
    const Matrix stream = activation();
    const Matrix branch = activation();
    const Matrix d_out = activation();
    const Matrix weight = rig.random(workload.width, 1, 0.5, 1);
    const Matrix bias = rig.random(workload.width, 1);
    const WeightGradient totals[] = {total(), total(), total()};

    const AddNorm op{
        norm.kind,         norm.eps,          output(),  output(),          rig.output(stream.rows, 2, DType::kF32),
        rig.input(stream), rig.input(branch), Dropout{}, rig.input(weight), rig.input(bias)};
    rig->add_norm(op);
    const Tensor d_stream = output();
    rig->add_norm_backward({norm.kind, d_stream, false, Tensor{}, rig.input(d_out), op.sum, op.moments, Dropout{},
                            op.weight, totals[0].tensor, totals[1].tensor, totals[2].tensor, true});
    if (!rig.first_run()) return;

    rig.expect("sum", op.sum, stream + branch);
    const Matrix sum = rig.read(op.sum);
    rig.expect("out", op.out, norm.forward(sum, weight, bias));
    const reference::Norm::Gradients expected = norm.backward(d_out, sum, weight);
    rig.expect("d_stream", d_stream, expected.d_x);
    expect_total(rig, "d_weight", totals[0], expected.d_weight);
    expect_total(rig, "d_bias", totals[1], reference::column_sums(d_out));
    expect_total(rig, "d_branch_bias", totals[2], reference::column_sums(rig.read(d_stream)));
  });
}

TEST_CASE("an activation's bias gradient over many rows", "[activation][large]") {
  const Workload workload =
      GENERATE(Workload{.tokens = 700, .ffn_width = 264}, Workload{.tokens = 8300, .ffn_width = 8});
  on_device([&](Rig& rig) {
    rig.reserve(workload);
    const Matrix x = rig.random(workload.tokens, 2 * workload.ffn_width, 3);
    const Matrix d_out = rig.random(workload.tokens, workload.ffn_width);
    const Tensor d_x = rig.in_out(x);
    const WeightGradient d_bias = rig.weight_gradient(x.cols, 1, false);
    rig->activate_backward({Activation::kSwiGlu, d_x, rig.input(d_out), d_x, d_bias.tensor, false});
    if (!rig.first_run()) return;

    const Matrix expected = reference::activate_backward(Activation::kSwiGlu, d_out, x);
    rig.expect("d_x", d_x, expected);
    expect_total(rig, "d_bias", d_bias, reference::column_sums(stored(expected, rig.dtype())));
  });
}

TEST_CASE("the gradients of query and key norms over very many tokens", "[rotary][large]") {
  on_device([&](Rig& rig) {
    const Indices lengths(130, 100);
    Workload workload = workload_of(lengths);
    const Heads heads = workload.heads = {1, 1, 32};
    rig.reserve(workload);
    const Matrix angles = tabulate(100, heads.size, [](int64_t, int64_t i) { return i < 16 ? 0.75 : 0.5; });
    const reference::Rotary rotary{heads, positions_in(lengths), angles, 1e-3F};
    const Matrix qkv = rig.random(workload.tokens, heads.qkv_width());
    const Matrix& d_out = qkv;  // so that the terms do not cancel, which would hide a lost one
    const Matrix weight = rig.random(heads.size, 1, 0.5, 1);
    const WeightGradient d_q = rig.weight_gradient(heads.size, 1, false);
    const WeightGradient d_k = rig.weight_gradient(heads.size, 1, false);
    const Rope forward{.heads = heads,
                       .rows = rig.rows(lengths),
                       .angles = rig.input(angles, DType::kF32),
                       .q_weight = rig.input(weight),
                       .k_weight = rig.input(weight),
                       .eps = rotary.eps,
                       .unnormed = rig.input(tabulate(qkv.rows, heads.rotated_width(), qkv))};
    rig->rope_backward({forward, rig.in_out(d_out), d_q.tensor, d_k.tensor, false});
    if (!rig.first_run()) return;

    const reference::Rotary::Gradients expected = rotary.backward(d_out, qkv, weight, weight);
    expect_total(rig, "d_q_weight", d_q, expected.d_q_weight);
    expect_total(rig, "d_k_weight", d_k, expected.d_k_weight);
  });
}

TEST_CASE("attention over a long row among many short ones", "[attention][large]") {
  const int64_t head_size = GENERATE(64, 80, 96, 128);
  CAPTURE(head_size);
  on_device([&](Rig& rig) {
    Indices lengths = short_rows(head_size == 64 ? 172 : 2);
    lengths.insert(lengths.begin() + 1, 290);
    Workload workload = workload_of(lengths);
    workload.heads = {2, 1, head_size};
    rig.reserve(workload);
    const reference::CausalAttention attention{workload.heads, positions_in(lengths), 0.25F, rig.dtype()};
    const Matrix qkv = rig.random(workload.tokens, workload.heads.qkv_width());
    const Matrix d_out = rig.random(workload.tokens, workload.heads.out_width());
    const Attention forward{.out = rig.output(d_out.rows, d_out.cols),
                            .log_sum_exp = rig.output(qkv.rows, workload.heads.query, DType::kF32),
                            .qkv = rig.input(qkv),
                            .heads = workload.heads,
                            .rows = rig.rows(lengths),
                            .scale = attention.scale};
    const AttentionBackward op{forward, rig.output(qkv.rows, qkv.cols), rig.input(d_out)};
    rig->attention(forward);
    rig->attention_backward(op);
    if (!rig.first_run()) return;

    rig.expect("out", forward.out, attention.forward(qkv));
    rig.expect("d_qkv", op.d_qkv, attention.backward(d_out, qkv));
  });
}

TEST_CASE("cross-entropy over the largest vocabularies", "[loss][large]") {
  const int32_t vocab = GENERATE(151'665, 262'144);
  on_device([&](Rig& rig) {
    const Matrix logits = rig.random(2, round_up(vocab, 128), 6);
    rig.reserve({.tokens = logits.rows, .vocab = logits.cols});
    const reference::Classifier classifier{{11, vocab - 1}, vocab, 0.1F};
    const CrossEntropy op{rig.exact_sum(), rig.in_out(logits), rig.input(classifier.targets), vocab, 0.1F, 0, 0.5F};
    rig->cross_entropy(op);
    if (!rig.first_run()) return;

    const Real loss = reference::column_sums(classifier.losses(logits))[0];
    CHECK(std::abs(rig.read_sum(op.loss) - loss.value) <= loss.error);
    rig.expect("d_logits", op.logits, classifier.gradient(logits, op.gradient_scale));
  });
}

}  // namespace
}  // namespace trainer::test
