// The operations that treat each token by itself.
#include <algorithm>
#include <numeric>

#include "tests/kernels/rig.h"
#include "tests/support/catch.h"

namespace trainer::test {
namespace {

struct Size {
  int64_t tokens;
  int64_t width;
};

TokenGroups group_by_id(Rig& rig, const Indices& ids) {
  Indices order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return ids[a] < ids[b]; });
  Indices starts;
  for (int32_t i = 0; i < std::ssize(order); ++i) {
    if (i == 0 || ids[order[i]] != ids[order[i - 1]]) starts.push_back(i);
  }
  starts.push_back(static_cast<int32_t>(order.size()));
  return {rig.input(order), rig.input(starts)};
}

TEST_CASE("embedding", "[embedding]") {
  struct Case {
    Indices lengths;
    int64_t vocab;
    int64_t width;
    bool positions;
    bool accumulate_table;
    bool accumulate_positions;
  };
  const Case c = GENERATE(Case{{1}, 5, 8, true, false, false},                     //
                          Case{{1, 63, 64, 65, 130}, 257, 77, true, true, false},  //
                          Case{{130, 2, 130}, 3, 136, true, false, true},          // each id is used very often
                          Case{{7, 20}, 40, 1031, false, false, false},            //
                          Case{{9}, 11, 24, false, true, false});
  CAPTURE(c.lengths, c.vocab, c.width);
  on_device([&](Rig& rig) {
    Workload workload = workload_of(c.lengths);
    const int64_t tokens = workload.tokens;
    const int64_t width = workload.width = rig.width(c.width);
    workload.vocab = c.vocab;
    rig.reserve(workload);
    const Indices ids = rig.random_indices(tokens, c.vocab);
    const Indices positions = positions_in(c.lengths);
    const Matrix table = rig.random(c.vocab, width);
    const Matrix places = c.positions ? rig.random(std::ranges::max(c.lengths) + 3, width) : Matrix();
    const Matrix d_out = rig.random(tokens, width);

    const Embed op{rig.output(tokens, width), rig.input(ids), rig.input(table), rig.input(places), rig.rows(c.lengths)};
    rig->embed(op);
    const WeightGradient d_table = rig.weight_gradient(c.vocab, width, c.accumulate_table);
    const WeightGradient d_places =
        c.positions ? rig.weight_gradient(places.rows, width, c.accumulate_positions) : WeightGradient();
    rig->embed_backward({rig.input(d_out), op.ids, group_by_id(rig, ids), op.rows, d_table.tensor, c.accumulate_table,
                         d_places.tensor, c.accumulate_positions});
    if (!rig.first_run()) return;

    const auto forward = [&](const Matrix& by_id, const Matrix& by_place) {
      return reference::gather(by_id, ids) + (by_place ? reference::gather(by_place, positions) : Matrix());
    };
    rig.expect("out", op.out, forward(table, places));
    rig.expect_gradient("d_table", d_table, reference::scatter(d_out, ids, c.vocab),
                        {table, [&](const Matrix& m) { return forward(m, places); }, d_out});
    if (!c.positions) return;
    rig.expect_gradient("d_position_table", d_places, reference::scatter(d_out, positions, places.rows),
                        {places, [&](const Matrix& m) { return forward(table, m); }, d_out});
  });
}

TEST_CASE("a frozen id gets no gradient", "[embedding]") {
  on_device([&](Rig& rig) {
    constexpr int32_t kFrozen = 1;
    const Indices lengths = {150, 151};
    Workload workload = workload_of(lengths);
    const int64_t width = workload.width = rig.width(24);
    rig.reserve(workload);
    const Indices ids = rig.random_indices(workload.tokens, 3);
    const Matrix d_out = rig.random(workload.tokens, width);
    const Tensor d_table = rig.output(3, width, DType::kF32);
    rig->embed_backward({.d_out = rig.input(d_out),
                         .ids = rig.input(ids),
                         .groups = group_by_id(rig, ids),
                         .rows = rig.rows(lengths),
                         .d_table = d_table,
                         .frozen_id = kFrozen});
    Matrix expected = reference::scatter(d_out, ids, 3);
    for (int64_t column = 0; column < width; ++column) expected[kFrozen * width + column] = 0;
    rig.expect("d_table", d_table, expected);
  });
}

TEST_CASE("linear", "[linear]") {
  struct Case {
    int64_t tokens;
    int64_t inputs;
    int64_t outputs;
    bool bias;
    bool accumulate;
  };
  const Case c =
      GENERATE(Case{1, 8, 8, true, false}, Case{1, 40, 3, false, true}, Case{65, 77, 130, true, true},
               Case{63, 24, 1601, true, false}, Case{3, 2051, 72, false, false}, Case{300, 9, 270, true, true},
               Case{2100, 8, 17, true, false}, Case{5, 300, 290, false, true}, Case{131, 8, 512, false, false},
               Case{130, 512, 9, false, true});  // strides that a CPU's cache dislikes
  CAPTURE(c.tokens, c.inputs, c.outputs);
  on_device([&](Rig& rig) {
    using reference::linear, reference::transposed;
    const int64_t inputs = rig.width(c.inputs);
    const int64_t outputs = rig.width(c.outputs);
    rig.reserve({.tokens = c.tokens, .width = inputs, .ffn_width = outputs});
    const Matrix x = rig.random(c.tokens, inputs);
    const Matrix weight = rig.random(outputs, inputs);
    const Matrix bias = c.bias ? rig.random(outputs, 1) : Matrix();
    const Matrix d_out = rig.random(c.tokens, outputs);

    const Linear op{rig.output(c.tokens, outputs), rig.input(x), rig.input(weight), rig.input(bias)};
    rig->linear(op);
    const Tensor d_x = rig.output(c.tokens, inputs);
    const WeightGradient d_weight = rig.weight_gradient(outputs, inputs, c.accumulate);
    const WeightGradient d_bias = c.bias ? rig.weight_gradient(outputs, 1, c.accumulate) : WeightGradient();
    rig->linear_backward({d_x, rig.input(d_out), op.x, op.weight, d_weight.tensor, d_bias.tensor, c.accumulate});
    if (!rig.first_run()) return;

    rig.expect("out", op.out, linear(x, weight, bias));
    rig.expect_gradient("d_x", d_x, linear(d_out, transposed(weight)),
                        {x, [&](const Matrix& m) { return linear(m, weight, bias); }, d_out});
    rig.expect_gradient("d_weight", d_weight, linear(transposed(d_out), transposed(x)),
                        {weight, [&](const Matrix& m) { return linear(x, m, bias); }, d_out});
    rig.expect_gradient("d_bias", d_bias, reference::column_sums(d_out),
                        {bias, [&](const Matrix& m) { return linear(x, weight, m); }, d_out});
  });
}

TEST_CASE("linear adds a residual, also in place", "[linear]") {
  const int64_t tokens = GENERATE(1, 70);  // for a single one, cuBLASLt may have no epilogue
  const bool has_bias = GENERATE(false, true);
  const bool in_place = GENERATE(false, true);
  CAPTURE(tokens, has_bias, in_place);
  on_device([&](Rig& rig) {
    const int64_t inputs = rig.width(21);
    const int64_t outputs = rig.width(131);
    rig.reserve({.tokens = tokens, .width = outputs, .ffn_width = inputs});
    const Matrix x = rig.random(tokens, inputs);
    const Matrix weight = rig.random(outputs, inputs);
    const Matrix bias = has_bias ? rig.random(outputs, 1) : Matrix();
    const Matrix residual = rig.random(tokens, outputs, 4);
    const Tensor out = in_place ? rig.in_out(residual) : rig.output(tokens, outputs);
    rig->linear({out, rig.input(x), rig.input(weight), rig.input(bias), in_place ? out : rig.input(residual)});

    // Each term may be rounded before it is added, and the bias may have joined either.
    const Matrix product = reference::linear(x, weight);
    const Matrix biases = bias ? reference::add_to_rows(Matrix(tokens, outputs), bias) : Matrix(tokens, outputs);
    rig.expect("out", out, stored(product, rig.dtype()) + stored(residual, rig.dtype()) + stored(biases, rig.dtype()));
  });
}

// A GPU finishes many in one launch. Here are more than fit in one, and some follow another into the same total.
TEST_CASE("many vector gradients are finished by one call", "[linear]") {
  const bool reserves = GENERATE(true, false);  // without, a GPU keeps running out of memory for the sums' parts
  on_device([&](Rig& rig) {
    constexpr int64_t kTotals = 70;
    if (reserves) rig.reserve({.tokens = 40, .width = 48});
    std::vector<Tensor> totals;
    std::vector<Matrix> expected(kTotals);
    const auto add_to = [&](int64_t index, bool accumulate) {
      const Matrix d_out = rig.random(1 + index % 40, totals[index].rows);
      rig->linear_backward({.d_out = rig.input(d_out), .d_bias = totals[index], .accumulate = accumulate});
      expected[index] = reference::column_sums(d_out) + (accumulate ? expected[index] : Matrix());
    };
    for (int64_t index = 0; index < kTotals; ++index) {
      totals.push_back(rig.output(8 + index % 6 * 8, 1, DType::kF32));
      add_to(index, false);
    }
    for (const bool accumulate : {true, false, true}) add_to(kTotals - 1, accumulate);
    add_to(0, true);
    rig->finish_vector_gradients();
    for (int64_t index = 0; index < kTotals; ++index) rig.expect("d_bias", totals[index], expected[index]);
  });
}

// What the two passes of a norm start from.
struct NormCase {
  reference::Norm norm;
  int64_t tokens;
  int64_t width;
  Matrix weight;
  Matrix bias;
  Indices places;
  Dropout dropout;

  NormCase(Rig& rig, NormKind kind, Size size, float rate)
      : norm{kind, 1e-3F}, tokens(size.tokens), width(rig.width(size.width)), weight(rig.random(width, 1, 0.5, 1)) {
    rig.reserve({.tokens = tokens, .width = width});
    if (kind == NormKind::kLayer) bias = rig.random(width, 1);
    if (rate == 0) return;
    places = rig.random_indices(tokens, 1 << 30);
    dropout = {rate, random_key(7, Purpose::kDropout), rig.input(places)};
  }

  AddNorm forward(Rig& rig, const Tensor& stream) const {
    return {.kind = norm.kind,
            .eps = norm.eps,
            .out = rig.output(tokens, width),
            .moments = rig.output(tokens, 2, DType::kF32),
            .stream = stream,
            .weight = rig.input(weight),
            .bias = rig.input(bias)};
  }
  Matrix drop(const Matrix& x) const { return reference::dropout(x, dropout, places); }
};

TEST_CASE("add and norm", "[norm]") {
  enum Form { kSeparateSum, kSumIsStream, kSumIsBranch, kNoStream, kNoStreamInPlace, kNoBranch };
  struct Case {
    Size size;
    Form form;
    float rate;
  };
  const Case c =
      GENERATE(Case{{1, 8}, kSeparateSum, 0}, Case{{65, 77}, kSeparateSum, 0.25F}, Case{{130, 136}, kSumIsStream, 0},
               Case{{9, 769}, kSumIsStream, 0.5F}, Case{{3, 4099}, kSumIsBranch, 0}, Case{{33, 40}, kSumIsBranch, 0.1F},
               Case{{5, 2056}, kNoStream, 0}, Case{{17, 264}, kNoStreamInPlace, 0.25F}, Case{{63, 23}, kNoBranch, 0});
  const NormKind kind = GENERATE(NormKind::kLayer, NormKind::kRms);
  CAPTURE(c.size.tokens, c.size.width, c.form, c.rate, kind);
  on_device([&](Rig& rig) {
    const NormCase n(rig, kind, c.size, c.rate);
    const bool has_stream = c.form != kNoStream && c.form != kNoStreamInPlace;
    const bool onto_branch = c.form == kSumIsBranch || c.form == kNoStreamInPlace;
    const Matrix stream = has_stream ? rig.random(n.tokens, n.width, 2, 0.5) : Matrix();
    const Matrix branch = c.form != kNoBranch ? rig.random(n.tokens, n.width) : Matrix();

    AddNorm op = n.forward(rig, c.form == kSumIsStream ? rig.in_out(stream) : rig.input(stream));
    op.branch = onto_branch ? rig.in_out(branch) : rig.input(branch);
    op.dropout = n.dropout;
    if (c.form == kSumIsStream) {
      op.sum = op.stream;
    } else if (c.form == kNoBranch) {
      op.sum = rig.input(rig.random(n.tokens, n.width));
    } else {
      op.sum = onto_branch ? op.branch : rig.output(n.tokens, n.width);
    }
    rig->add_norm(op);
    if (!rig.first_run()) return;

    if (branch) rig.expect("sum", op.sum, n.drop(branch) + stream);
    const Matrix sum = branch ? rig.read(op.sum) : stream;
    rig.expect("moments", op.moments, n.norm.moments(sum));
    rig.expect("out", op.out, n.norm.forward(sum, n.weight, n.bias));
  });
}

TEST_CASE("a norm survives a large mean and a constant row, and shows a NaN", "[norm]") {
  const NormKind kind = GENERATE(NormKind::kLayer, NormKind::kRms);
  on_device([&](Rig& rig) {
    const NormCase n(rig, kind, {4, 72}, 0);
    Matrix x = rig.random(n.tokens, n.width, 2, 200);
    for (int64_t column = 0; column < n.width; ++column) x(1, column) = 0;
    x(2, 5) = kNaN;
    const AddNorm op = n.forward(rig, rig.input(x));
    rig->add_norm(op);
    rig.expect("out", op.out, n.norm.forward(x, n.weight, n.bias));
  });
}

TEST_CASE("add and norm, backward", "[norm]") {
  struct Case {
    Size size;
    float rate;
    bool add_to_stream;
    bool branch_bias;
    bool accumulate;
  };
  const Case c = GENERATE(Case{{1, 8}, 0, false, false, false}, Case{{65, 77}, 0.25F, true, true, true},
                          Case{{130, 136}, 0, true, true, false}, Case{{9, 769}, 0.5F, false, false, true},
                          Case{{3, 4099}, 0, true, false, true}, Case{{5, 2056}, 0.1F, false, true, false},
                          Case{{2100, 8}, 0, false, true, true});
  const NormKind kind = GENERATE(NormKind::kLayer, NormKind::kRms);
  CAPTURE(c.size.tokens, c.size.width, c.rate, kind);
  on_device([&](Rig& rig) {
    const NormCase n(rig, kind, c.size, c.rate);
    const Matrix sum = rig.random(n.tokens, n.width, 2, 0.5);
    const Matrix d_out = rig.random(n.tokens, n.width);
    const Matrix d_later = c.add_to_stream ? rig.random(n.tokens, n.width) : Matrix();
    const auto gradient_if = [&](bool present) {
      return present ? rig.weight_gradient(n.width, 1, c.accumulate) : WeightGradient();
    };
    const WeightGradient d_weight = gradient_if(true);
    const WeightGradient d_bias = gradient_if(kind == NormKind::kLayer);
    const WeightGradient d_branch_bias = gradient_if(c.branch_bias);

    const AddNorm forward = n.forward(rig, rig.input(sum));
    rig->add_norm(forward);
    const AddNormBackward op{.kind = kind,
                             .d_stream = d_later ? rig.in_out(d_later) : rig.output(n.tokens, n.width),
                             .add_to_stream = c.add_to_stream,
                             .d_branch = c.rate > 0 ? rig.output(n.tokens, n.width) : Tensor(),
                             .d_out = rig.input(d_out),
                             .sum = forward.stream,
                             .moments = forward.moments,
                             .dropout = n.dropout,
                             .weight = forward.weight,
                             .d_weight = d_weight.tensor,
                             .d_bias = d_bias.tensor,
                             .d_branch_bias = d_branch_bias.tensor,
                             .accumulate = c.accumulate};
    rig->add_norm_backward(op);
    if (!rig.first_run()) return;

    // The sum reaches the loss through the norm, and also directly, through the later layers.
    const auto loss_terms = [&](const Matrix& x) {
      Matrix terms = n.norm.forward(x, n.weight, n.bias);
      for (int64_t i = 0; i < x.size(); ++i) terms[i] = terms[i] * d_out[i] + (d_later ? x[i] * d_later[i] : 0);
      return terms;
    };
    const auto with_branch = [&](const Matrix& branch) { return loss_terms(sum + n.drop(branch)); };
    const Matrix ones = tabulate(n.tokens, n.width, [](int64_t, int64_t) { return 1; });
    const Matrix zeros(n.tokens, n.width);

    const reference::Norm::Gradients expected = n.norm.backward(d_out, sum, n.weight);
    const Matrix d_stream = expected.d_x + d_later;
    const Matrix d_branch = n.drop(stored(d_stream, rig.dtype()));
    rig.expect_gradient("d_stream", op.d_stream, d_stream, {sum, loss_terms, ones});
    rig.expect_gradient("d_branch", op.d_branch, d_branch, {zeros, with_branch, ones});
    rig.expect_gradient(
        "d_branch_bias", d_branch_bias, reference::column_sums(op.d_branch ? stored(d_branch, rig.dtype()) : d_branch),
        {Matrix(n.width, 1), [&](const Matrix& m) { return with_branch(reference::add_to_rows(zeros, m)); }, ones});
    rig.expect_gradient("d_weight", d_weight, expected.d_weight,
                        {n.weight, [&](const Matrix& m) { return n.norm.forward(sum, m, n.bias); }, d_out});
    rig.expect_gradient("d_bias", d_bias, reference::column_sums(d_out),
                        {n.bias, [&](const Matrix& m) { return n.norm.forward(sum, n.weight, m); }, d_out});
  });
}

int64_t input_width(Activation kind, int64_t width) { return is_gated(kind) ? 2 * width : width; }

TEST_CASE("activations", "[activation]") {
  struct Case {
    Size size;
    bool in_place;
    bool bias;
    bool accumulate;
  };
  const Case c = GENERATE(Case{{1, 8}, false, true, false}, Case{{65, 77}, true, true, true},
                          Case{{130, 136}, true, false, false}, Case{{5, 3077}, true, true, false},
                          Case{{2100, 8}, false, true, true}, Case{{3, 264}, false, false, true});
  const Activation kind = GENERATE(Activation::kGelu, Activation::kSwiGlu, Activation::kGeGlu);
  CAPTURE(c.size.tokens, c.size.width, kind);
  on_device([&](Rig& rig) {
    const int64_t tokens = c.size.tokens;
    const int64_t width = rig.width(c.size.width);
    rig.reserve({.tokens = tokens, .ffn_width = width});
    const Matrix x = rig.random(tokens, input_width(kind, width), 5);
    const Matrix d_out = rig.random(tokens, width);

    const Activate op{kind, rig.output(tokens, width), c.in_place ? rig.in_out(x) : rig.input(x)};
    rig->activate(op);
    const Tensor d_x = c.in_place ? op.x : rig.output(tokens, x.cols);
    const WeightGradient d_bias = c.bias ? rig.weight_gradient(x.cols, 1, c.accumulate) : WeightGradient();
    rig->activate_backward({kind, d_x, rig.input(d_out), op.x, d_bias.tensor, c.accumulate});
    if (!rig.first_run()) return;

    const auto forward = [&](const Matrix& m) { return reference::activate(kind, m); };
    const Matrix expected = reference::activate_backward(kind, d_out, x);
    rig.expect("out", op.out, forward(x));
    rig.expect_gradient("d_x", d_x, expected, {x, forward, d_out});
    rig.expect_gradient(
        "d_bias", d_bias, reference::column_sums(stored(expected, rig.dtype())),
        {Matrix(x.cols, 1), [&](const Matrix& m) { return forward(reference::add_to_rows(x, m)); }, d_out});
  });
}

TEST_CASE("the activations of MLPs", "[activation]") {
  const Activation kind = GENERATE(Activation::kRelu, Activation::kTanh, Activation::kSigmoid);
  const double spread = GENERATE(0.3, 5.0, 200.0);
  CAPTURE(kind, spread);
  on_device([&](Rig& rig) {
    constexpr int64_t kRows = 33;
    const int64_t width = rig.width(77);
    rig.reserve({.tokens = kRows, .ffn_width = width});
    const Matrix x = rig.random(kRows, width, spread);
    const Matrix d_out = rig.random(kRows, width);
    const Activate op{kind, rig.output(kRows, width), rig.input(x)};
    rig->activate(op);
    const Tensor gradient = rig.in_out(d_out);
    rig->activate_backward({.kind = kind, .d_x = gradient, .d_out = gradient, .x = op.x});
    rig.expect("out", op.out, reference::activate(kind, x));
    rig.expect("d_x", gradient, reference::activate_backward(kind, d_out, x));
  });
}

TEST_CASE("activations saturate far from zero, and show a NaN", "[activation]") {
  const Activation kind = GENERATE(Activation::kGelu, Activation::kSwiGlu, Activation::kGeGlu);
  on_device([&](Rig& rig) {
    const std::vector<double> extremes{0, 12, -12, 90, -90, 200, -200, 10240, -10240, 0x1p30, -0x1p30, kNaN, kInfinity};
    const int64_t width = rig.width(std::ssize(extremes));
    rig.reserve({.tokens = 1, .ffn_width = width});
    Matrix x = rig.random(1, input_width(kind, width));
    std::copy(extremes.begin(), extremes.end(), x.elements.begin());
    const Matrix d_out = rig.random(1, width);

    const Activate op{kind, rig.output(1, width), rig.input(x)};
    rig->activate(op);
    const Tensor d_x = rig.output(1, x.cols);
    rig->activate_backward({.kind = kind, .d_x = d_x, .d_out = rig.input(d_out), .x = op.x});
    rig.expect("out", op.out, reference::activate(kind, x));
    rig.expect("d_x", d_x, reference::activate_backward(kind, d_out, x));
  });
}

}  // namespace
}  // namespace trainer::test
