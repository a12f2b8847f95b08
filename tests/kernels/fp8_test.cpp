// The operations of fp8, on the GPUs that have them. The casts must be exact.
#include "kernels/fp8.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "tests/kernels/rig.h"
#include "tests/support/catch.h"

namespace trainer::test {
namespace {

void with_fp8(const std::function<void(Rig&)>& run_case) {
  on_device([&](Rig& rig) {
    if (rig->info().multiplies_fp8 && rig.dtype() == DType::kBf16) run_case(rig);
  });
}

// A format's finite magnitudes, in the order of their codes.
std::vector<double> magnitudes_of(DType format) {
  const int steps = format == DType::kE4M3 ? 8 : 4;  // between powers of two
  const double largest = format == DType::kE4M3 ? 448 : 57344;
  double spacing = format == DType::kE4M3 ? 0x1p-9 : 0x1p-16;
  std::vector<double> magnitudes{0};
  while (magnitudes.back() < largest) {
    if (magnitudes.back() == 2 * steps * spacing) spacing *= 2;
    magnitudes.push_back(magnitudes.back() + spacing);
  }
  return magnitudes;
}

// CastToFp8, by searching.
struct Rounded {
  double amax = 0;
  double scale = 0x1p-126;
  Matrix values;  // times the scale
  std::string codes, transposed_codes;

  Rounded(const Matrix& x, DType format)
      : values(x), codes(x.size(), 0), transposed_codes(x.cols * round_up(x.rows, kFp8Multiple), 0) {
    const std::vector<double> magnitudes = magnitudes_of(format);
    for (const Real& element : x.elements) amax = std::max(amax, std::abs(element.value));
    while (amax / scale > magnitudes.back()) scale *= 2;
    for (int64_t i = 0; i < x.size(); ++i) {
      const double wanted = std::abs(x[i].value) / scale;
      auto code = std::ranges::lower_bound(magnitudes, wanted) - magnitudes.begin();
      const double middle = code > 0 ? (magnitudes[code - 1] + magnitudes[code]) / 2 : 0;
      if (wanted < middle || (wanted == middle && code % 2 == 1)) --code;
      values[i] = std::copysign(magnitudes[code] * scale, x[i].value);
      codes[i] = static_cast<char>(code + (std::signbit(x[i].value) ? 128 : 0));
      transposed_codes[i % x.cols * round_up(x.rows, kFp8Multiple) + i / x.cols] = codes[i];
    }
  }
};

Tensor new_amax(Rig& rig) { return rig.in_out(Matrix(1, 1), DType::kF32); }

CastToFp8 cast(Rig& rig, const Matrix& x, DType format, bool plain = true, bool transposed = true) {
  const CastToFp8 op{.out = plain ? rig.output(x.rows, x.cols, format) : Tensor(),
                     .transposed = transposed ? rig.output(x.cols, round_up(x.rows, kFp8Multiple), format) : Tensor(),
                     .scale = rig.output(1, 1, DType::kF32),
                     .x = rig.input(x),
                     .amax = new_amax(rig)};
  rig->fp8().raise_amax(op.amax, op.x);
  rig->fp8().cast(op);
  return op;
}

void expect_exact_cast(Rig& rig, const Matrix& x, DType format, bool plain = true, bool transposed = true) {
  const CastToFp8 op = cast(rig, x, format, plain, transposed);
  const Rounded expected(x, format);
  CHECK(rig.read(op.amax)[0].value == expected.amax);
  CHECK(rig.read(op.scale)[0].value == expected.scale);
  const bool plain_is_right = !plain || rig.bits(op.out) == expected.codes;
  const bool transposed_is_right = !transposed || rig.bits(op.transposed) == expected.transposed_codes;
  CHECK(plain_is_right);
  CHECK(transposed_is_right);
}

TEST_CASE("fp8: either layout of any shape", "[fp8]") {
  struct Case {
    int64_t rows;
    int64_t cols;
    bool plain;
    bool transposed;
  };
  const DType format = GENERATE(DType::kE4M3, DType::kE5M2);
  const Case c = GENERATE(Case{1, 16, true, true}, Case{131, 144, true, true}, Case{16, 272, true, false},
                          Case{257, 48, false, true});
  CAPTURE(format, c.rows, c.cols);
  with_fp8([&](Rig& rig) { expect_exact_cast(rig, rig.random(c.rows, c.cols, 3), format, c.plain, c.transposed); });
}

TEST_CASE("fp8: every fraction of bf16, from the largest number down to nothing", "[fp8]") {
  const DType format = GENERATE(DType::kE4M3, DType::kE5M2);
  with_fp8([&](Rig& rig) {
    const auto element = [](int64_t row, int64_t col) {
      return std::ldexp(static_cast<double>(128 + col), -static_cast<int>(row)) * (row % 3 == 0 ? -1 : 1);
    };
    expect_exact_cast(rig, tabulate(36, 128, element), format);
  });
}

TEST_CASE("fp8: the scale at its edges", "[fp8]") {
  const DType format = GENERATE(DType::kE4M3, DType::kE5M2);
  const double amax = GENERATE(0.0, 0x1p-130, 0x1p-100, 1.0, -1.75, 1.75 + 0x1p-7, 0x1.fep127);
  CAPTURE(format, amax);
  with_fp8([&](Rig& rig) {
    Matrix x(1, 16);
    x[10] = amax;
    x[11] = amax / 2;
    expect_exact_cast(rig, x, format);
  });
}

TEST_CASE("fp8: an operand that is not finite spoils the product", "[fp8]") {
  const double spoiler = GENERATE(-kInfinity, -kNaN);
  with_fp8([&](Rig& rig) {
    Matrix x = rig.random(3, 16);
    x[20] = spoiler;
    const CastToFp8 left = cast(rig, x, DType::kE4M3);
    const CastToFp8 right = cast(rig, rig.random(16, 16), DType::kE4M3);
    const Tensor out = rig.output(3, 16);
    rig->zero(out);
    rig->fp8().multiply({out, {left.out, left.scale}, {right.out, right.scale}});
    rig.expect("out", out, tabulate(3, 16, [](int64_t, int64_t) { return kNaN; }));
  });
}

void expect_amax(const std::string& name, Rig& rig, const Tensor& amax, const Tensor& result) {
  INFO(name);
  double largest = 0;
  for (const Real& element : rig.read(result).elements) largest = std::max(largest, std::abs(element.value));
  CHECK(largest > 0);
  CHECK(rig.read(amax)[0].value == largest);
}

TEST_CASE("fp8: norms and activations find the maxima of their results", "[fp8]") {
  const int64_t tokens = GENERATE(1, 37);
  const bool is_gpt2 = GENERATE(true, false);
  CAPTURE(tokens, is_gpt2);
  with_fp8([&](Rig& rig) {
    constexpr int64_t kWidth = 272;
    rig.reserve({.tokens = tokens, .width = kWidth, .ffn_width = kWidth});
    const auto random = [&](int64_t cols) { return rig.input(rig.random(tokens, cols, 3)); };
    const auto d_vector = [&] { return rig.output(kWidth, 1, DType::kF32); };
    const AddNorm norm{.kind = is_gpt2 ? NormKind::kLayer : NormKind::kRms,
                       .eps = 1e-5F,
                       .out = rig.output(tokens, kWidth),
                       .sum = rig.output(tokens, kWidth),
                       .moments = rig.output(tokens, 2, DType::kF32),
                       .branch = random(kWidth),
                       .dropout = {is_gpt2 ? 0.5F : 0, 1, rig.input(rig.random_indices(tokens, 100))},
                       .weight = rig.input(rig.random(kWidth, 1)),
                       .bias = is_gpt2 ? rig.input(rig.random(kWidth, 1)) : Tensor(),
                       .amax = new_amax(rig)};
    rig->add_norm(norm);
    expect_amax("add_norm", rig, norm.amax, norm.out);

    const AddNormBackward of_norm{.kind = norm.kind,
                                  .d_stream = rig.in_out(rig.random(tokens, kWidth)),
                                  .d_branch = is_gpt2 ? rig.output(tokens, kWidth) : Tensor(),
                                  .d_out = random(kWidth),
                                  .sum = norm.sum,
                                  .moments = norm.moments,
                                  .dropout = norm.dropout,
                                  .weight = norm.weight,
                                  .d_weight = d_vector(),
                                  .d_bias = is_gpt2 ? d_vector() : Tensor(),
                                  .amax = new_amax(rig)};
    rig->add_norm_backward(of_norm);
    rig->finish_vector_gradients();
    expect_amax("add_norm_backward", rig, of_norm.amax, is_gpt2 ? of_norm.d_branch : of_norm.d_stream);

    const Activate activation{.kind = is_gpt2 ? Activation::kGelu : Activation::kSwiGlu,
                              .out = rig.output(tokens, kWidth),
                              .x = random(is_gpt2 ? kWidth : 2 * kWidth),
                              .amax = new_amax(rig)};
    rig->activate(activation);
    expect_amax("activate", rig, activation.amax, activation.out);

    const ActivateBackward of_activation{.kind = activation.kind,
                                         .d_x = rig.output(tokens, activation.x.cols),
                                         .d_out = random(kWidth),
                                         .x = activation.x,
                                         .amax = new_amax(rig)};
    rig->activate_backward(of_activation);
    expect_amax("activate_backward", rig, of_activation.amax, of_activation.d_x);
  });
}

TEST_CASE("fp8: attention and the rotation find the maxima of their results", "[fp8]") {
  const Heads heads = GENERATE(Heads{1, 1, 64}, Heads{2, 1, 32}, Heads{1, 1, 256});
  // Of queries, keys and values, the one that is far smaller than the others has the largest gradient.
  const int smallest = GENERATE(0, 1, 2);
  CAPTURE(heads.query, smallest);
  with_fp8([&](Rig& rig) {
    const Indices lengths{19, 2};
    constexpr int64_t kTokens = 21;
    rig.reserve({.tokens = kTokens, .heads = heads});
    Matrix qkv = rig.random(kTokens, heads.qkv_width(), 8);
    for (int64_t i = 0; i < qkv.size(); ++i) {
      const int64_t column = i % qkv.cols;
      const int part = column < heads.out_width() ? 0 : column < heads.rotated_width() ? 1 : 2;
      if (part == smallest) qkv[i].value /= 64;
    }
    const Attention forward{.out = rig.output(kTokens, heads.out_width()),
                            .log_sum_exp = rig.output(kTokens, heads.query, DType::kF32),
                            .qkv = rig.input(qkv),
                            .heads = heads,
                            .rows = rig.rows(lengths),
                            .scale = 0.125F,
                            .amax = new_amax(rig)};
    rig->attention(forward);
    expect_amax("attention", rig, forward.amax, forward.out);

    const Tensor angles = rig.input(rig.random(kTokens, heads.size), DType::kF32);
    const AttentionBackward backward{.forward = forward,
                                     .d_qkv = rig.output(kTokens, qkv.cols),
                                     .d_out = rig.input(rig.random(kTokens, heads.out_width())),
                                     .angles = angles,
                                     .amax = new_amax(rig)};
    rig->attention_backward(backward);
    expect_amax("attention_backward", rig, backward.amax, backward.d_qkv);

    const Tensor weight = rig.input(rig.random(heads.size, 1));
    const RopeBackward rotation{.forward = {.heads = heads,
                                            .rows = forward.rows,
                                            .angles = angles,
                                            .q_weight = weight,
                                            .k_weight = weight,
                                            .unnormed = rig.input(rig.random(kTokens, heads.rotated_width()))},
                                .d_qkv = backward.d_qkv,
                                .d_q_weight = rig.output(heads.size, 1, DType::kF32),
                                .d_k_weight = rig.output(heads.size, 1, DType::kF32),
                                .amax = new_amax(rig)};
    rig->rope_backward(rotation);
    rig->finish_vector_gradients();
    expect_amax("rope_backward", rig, rotation.amax, rotation.d_qkv);

    const Tensor few_angles = rig.input(rig.random(kTokens, 24), DType::kF32);
    const RopeBackward of_a_part{.forward = {.heads = heads, .rows = forward.rows, .angles = few_angles},
                                 .d_qkv = backward.d_qkv,
                                 .amax = new_amax(rig)};
    rig->rope_backward(of_a_part);
    expect_amax("rope_backward of a part of each head", rig, of_a_part.amax, of_a_part.d_qkv);
  });
}

// A GPU's tensor cores keep about 14 bits of a sum of fp8, where the simulator keeps all of fp32's.
Matrix product_of(const Matrix& left, const Matrix& right) {
  return tabulate(left.rows, right.rows, [&](int64_t row, int64_t col) {
    return sum(left.cols, [&](int64_t k) { return step(left(row, k).value * right(col, k).value, 0, 0x1p-11); });
  });
}

TEST_CASE("fp8: a linear layer's three products", "[fp8]") {
  const int64_t tokens = GENERATE(1, 37);
  const bool adds = GENERATE(false, true);
  CAPTURE(tokens, adds);
  with_fp8([&](Rig& rig) {
    using reference::transposed;
    const Matrix x = rig.random(tokens, 48, 20);
    const Matrix weight = rig.random(80, 48, 0.01);
    const Matrix d_out = rig.random(tokens, 80, 0.1);
    const Matrix bias = adds ? rig.random(80, 1) : Matrix();
    const Matrix residual = adds ? rig.random(tokens, 80) : Matrix();
    const CastToFp8 of_x = cast(rig, x, DType::kE4M3);
    const CastToFp8 of_weight = cast(rig, weight, DType::kE4M3);
    const CastToFp8 of_d_out = cast(rig, d_out, DType::kE5M2);

    const Tensor out = rig.output(tokens, 80);
    const Tensor d_x = rig.output(tokens, 48);
    const WeightGradient d_weight = rig.weight_gradient(80, 48, adds);
    rig->fp8().multiply({.out = out,
                         .left = {of_x.out, of_x.scale},
                         .right = {of_weight.out, of_weight.scale},
                         .bias = rig.input(bias),
                         .addend = rig.input(residual),
                         .accumulates_fast = true});
    rig->fp8().multiply({d_x, {of_d_out.out, of_d_out.scale}, {of_weight.transposed, of_weight.scale}});
    rig->fp8().multiply({.out = d_weight.tensor,
                         .left = {of_d_out.transposed, of_d_out.scale},
                         .right = {of_x.transposed, of_x.scale},
                         .addend = adds ? d_weight.tensor : Tensor()});

    const Matrix x8 = Rounded(x, DType::kE4M3).values;
    const Matrix weight8 = Rounded(weight, DType::kE4M3).values;
    const Matrix d_out8 = Rounded(d_out, DType::kE5M2).values;
    // cuBLASLt may round the product before it adds to it.
    rig.expect("out", out, reference::add_to_rows(stored(product_of(x8, weight8), DType::kBf16) + residual, bias));
    rig.expect("d_x", d_x, product_of(d_out8, transposed(weight8)));
    rig.expect("d_weight", d_weight.tensor, product_of(transposed(d_out8), transposed(x8)) + d_weight.before);
  });
}

}  // namespace
}  // namespace trainer::test
