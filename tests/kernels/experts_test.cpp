// The operations of a mixture of experts.
#include "kernels/experts.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "tests/kernels/rig.h"
#include "tests/support/catch.h"

namespace trainer::test {
namespace {

Indices indices_in(const Rig& rig, const Tensor& tensor) {
  Indices values(tensor.size());
  std::memcpy(values.data(), rig.bits(tensor).data(), tensor.bytes());
  return values;
}

Routing new_routing(Rig& rig, int64_t tokens, int64_t experts, int64_t choices) {
  return {rig.output(tokens, choices, DType::kI32), rig.output(tokens, choices, DType::kF32),
          rig.output(tokens, choices, DType::kI32), rig.output(tokens * choices, 1, DType::kI32),
          rig.output(experts + 1, 1, DType::kI32)};
}

// The numbers from 0 on, stably sorted by a key.
template <class Key>
Indices order_by(int64_t count, const Key& key) {
  Indices order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, key);
  return order;
}

struct Router {
  int64_t experts;
  int64_t choices;
  bool normalises;

  Indices choose(const Matrix& logits) const {
    Indices chosen;
    for (int64_t token = 0; token < logits.rows; ++token) {
      const Indices order = order_by(experts, [&](int32_t e) { return -logits(token, e).value; });
      chosen.insert(chosen.end(), order.begin(), order.begin() + choices);
    }
    return chosen;
  }

  Matrix probabilities(const Matrix& logits) const {
    const Matrix powers = tabulate(logits.rows, experts, [&](int64_t token, int64_t e) {
      // Subtracting the largest logit rounds once more.
      return exp(Real(logits(token, e).value, 8 * kStepError));
    });
    const Matrix totals = reference::column_sums(reference::transposed(powers));
    return tabulate(logits.rows, experts, [&](int64_t token, int64_t e) { return powers(token, e) / totals[token]; });
  }

  Matrix weights(const Matrix& probabilities, const Indices& chosen) const {
    return tabulate(probabilities.rows, choices, [&](int64_t token, int64_t choice) {
      const auto of = [&](int64_t j) { return probabilities(token, chosen[token * choices + j]); };
      return normalises ? of(choice) / sum(choices, of) : of(choice);
    });
  }
};

TEST_CASE("tokens are routed and sorted, and the logits get their gradient", "[experts]") {
  struct Case {
    int64_t tokens;
    Router router;
    bool balances;
  };
  // One has more experts than a warp has lanes, one has several warps sort, and in one all experts are chosen.
  const Case c = GENERATE(Case{1, {6, 2, true}, true}, Case{23, {70, 8, false}, true}, Case{301, {8, 2, true}, false},
                          Case{9, {3, 3, false}, false});
  const auto [experts, choices, normalises] = c.router;
  CAPTURE(c.tokens, experts, choices, normalises);
  on_device([&](Rig& rig) {
    const Router& router = c.router;
    rig.reserve({});
    // Quarters tie often. The padding would win if it counted.
    const Matrix random = rig.random(c.tokens, router.experts, 12);
    const Matrix logits = tabulate(c.tokens, rig.width(router.experts + 1), [&](int64_t token, int64_t e) {
      return e < router.experts ? std::round(random(token, e).value) / 4 : 100;
    });
    const Indices drawn = rig.random_indices(router.experts, 50);
    const std::vector<int64_t> previous(drawn.begin(), drawn.end());
    const Route op{new_routing(rig, c.tokens, router.experts, router.choices), rig.input(logits, DType::kF32),
                   router.normalises, rig.in_out(previous)};
    rig->experts().route(op);
    const Matrix d_weights = rig.random(c.tokens, router.choices);
    const RouteBackward backward{op, rig.output(c.tokens, logits.cols), rig.input(d_weights, DType::kF32),
                                 rig.in_out(c.balances ? previous : std::vector<int64_t>(router.experts)), 3};
    rig->experts().route_backward(backward);
    if (!rig.first_run()) return;

    const Indices chosen = router.choose(logits);
    const Indices sorted = order_by(std::ssize(chosen), [&](int32_t choice) { return chosen[choice]; });
    Indices tokens = sorted, starts = {0};
    for (int32_t& token : tokens) token /= static_cast<int32_t>(router.choices);
    std::vector<int64_t> counts = previous;
    for (int32_t e = 0; e < router.experts; ++e) {
      counts[e] += std::ranges::count(chosen, e);
      starts.push_back(starts.back() + static_cast<int32_t>(counts[e] - previous[e]));
    }
    CHECK(indices_in(rig, op.routing.chosen) == chosen);
    CHECK(indices_in(rig, op.routing.rows) == order_by(std::ssize(sorted), [&](int32_t row) { return sorted[row]; }));
    CHECK(indices_in(rig, op.routing.tokens) == tokens);
    CHECK(indices_in(rig, op.routing.starts) == starts);
    CHECK(rig.read_integers(op.counts) == counts);
    const Matrix p = router.probabilities(logits), weights = router.weights(p, chosen);
    rig.expect("weights", op.routing.weights, weights);

    // The loss of a token is its weights times `d_weights`, plus the balancing term.
    const double per_count = c.balances ? 3.0 / std::accumulate(previous.begin(), previous.end(), 0.0) : 0;
    const auto pull = [&](int64_t e) { return Real(per_count) * static_cast<double>(previous[e]); };
    const auto losses = [&](const Matrix& at) {
      const Matrix probabilities = router.probabilities(at), weighed = router.weights(probabilities, chosen);
      return tabulate(c.tokens, 1, [&](int64_t token, int64_t) {
        return sum(router.choices, [&](int64_t j) { return weighed(token, j) * d_weights(token, j); }) +
               sum(router.experts, [&](int64_t e) { return probabilities(token, e) * pull(e); });
      });
    };
    const Matrix expected = tabulate(c.tokens, logits.cols, [&](int64_t token, int64_t e) -> Real {
      if (e >= router.experts) return 0;
      const auto is = [&](int64_t j) { return chosen[token * router.choices + j] == e ? 1.0 : 0.0; };
      const Real competing =
          router.normalises ? sum(router.choices, [&](int64_t j) { return is(j) * weights(token, j); }) : p(token, e);
      return sum(router.choices,
                 [&](int64_t j) { return d_weights(token, j) * weights(token, j) * (is(j) - competing); }) +
             p(token, e) * (pull(e) - sum(router.experts, [&](int64_t i) { return p(token, i) * pull(i); }));
    });
    const Matrix ones = tabulate(c.tokens, 1, [](int64_t, int64_t) { return 1; });
    rig.expect_gradient("d_logits", backward.d_logits, expected, {logits, losses, ones});
  });
}

TEST_CASE("logits that are not finite still choose different experts", "[experts]") {
  on_device([&](Rig& rig) {
    rig.reserve({});
    Matrix logits(3, 8);
    for (int64_t e = 0; e < 8; ++e) {
      logits(0, e) = kNaN;
      logits(1, e) = e == 2 ? 1 : -kInfinity;
    }
    logits(2, 3) = kNaN;
    const Route op{new_routing(rig, 3, 4, 2), rig.input(logits, DType::kF32)};
    rig->experts().route(op);
    CHECK(indices_in(rig, op.routing.chosen) == Indices{0, 1, 2, 0, 0, 1});
    rig.expect("weights", op.routing.weights, tabulate(3, 2, [](int64_t token, int64_t choice) {
                 return token == 1 ? static_cast<double>(1 - choice) : kNaN;
               }));
  });
}

TEST_CASE("each expert's rows are multiplied by its matrix, and make its gradient", "[experts][linear]") {
  struct Case {
    Indices starts;
    int64_t outputs, inputs;
    bool accumulate;
  };
  // Experts without rows, with a few, with just a tile and with more; several tiles across, and an adapter's width.
  const Case c = GENERATE(Case{{0, 0, 3, 131, 131, 272, 272}, 19, 45, false}, Case{{0, 1, 1, 38}, 139, 203, true},
                          Case{{0, 5, 7}, 8, 1100, false});
  CAPTURE(c.starts, c.outputs, c.inputs, c.accumulate);
  on_device([&](Rig& rig) {
    constexpr int64_t kMargin = 8;
    rig.reserve({});
    const int64_t rows = c.starts.back(), experts = std::ssize(c.starts) - 1;
    const int64_t outputs = rig.width(c.outputs), inputs = rig.width(c.inputs);
    const Matrix weights = rig.random(experts * outputs, inputs);
    const Matrix x = rig.random(rows, kMargin + inputs), d_out = rig.random(rows, kMargin + outputs);
    const auto inside = [&](const Tensor& whole) { return Block(whole).columns(kMargin, whole.cols - kMargin); };
    const Tensor starts = rig.input(c.starts), on_device = rig.input(weights);
    const float factor = c.accumulate ? 1 : 1.5F;

    for (const bool backward : {false, true}) {
      const Matrix &from = backward ? d_out : x, &before = backward ? x : d_out;
      const Tensor out = rig.in_out(before);
      rig->experts().grouped_product(
          {inside(out), inside(rig.input(from)), on_device, starts, backward, factor, c.accumulate});
      if (!rig.first_run()) continue;
      rig.expect(backward ? "d_x" : "out", out, tabulate(rows, before.cols, [&](int64_t row, int64_t col) -> Real {
                   if (col < kMargin) return before(row, col);
                   const int64_t top = (std::ranges::upper_bound(c.starts, row) - c.starts.begin() - 1) * outputs;
                   const Real product = sum(from.cols - kMargin, [&](int64_t k) {
                     return from(row, kMargin + k) *
                            (backward ? weights(top + k, col - kMargin) : weights(top + col - kMargin, k));
                   });
                   return c.accumulate ? before(row, col) + stored(product, out.dtype) : factor * product;
                 }));
    }

    const WeightGradient d_weights = rig.weight_gradient(experts * outputs, inputs, c.accumulate);
    rig->experts().grouped_gradient(
        {d_weights.tensor, inside(rig.input(d_out)), inside(rig.input(x)), starts, c.accumulate});
    if (!rig.first_run()) return;
    const Matrix expected = tabulate(experts * outputs, inputs, [&](int64_t row, int64_t col) {
      const int64_t first = c.starts[row / outputs];
      return sum(c.starts[row / outputs + 1] - first,
                 [&](int64_t i) { return d_out(first + i, kMargin + row % outputs) * x(first + i, kMargin + col); });
    });
    rig.expect("d_weights", d_weights.tensor, expected + d_weights.before);
  });
}

TEST_CASE("rows are activated with their weights, and summed for each token", "[experts]") {
  const int64_t choices = GENERATE(1, 5);
  CAPTURE(choices);
  on_device([&](Rig& rig) {
    constexpr int64_t kTokens = 19;
    const int64_t rows = kTokens * choices, width = rig.width(choices == 1 ? 1030 : 261);
    rig.reserve({});
    const Indices keys = rig.random_indices(rows, 1000);
    const Indices row_of = order_by(rows, [&](int32_t choice) { return keys[choice]; });
    const Indices choice_of = order_by(rows, [&](int32_t choice) { return row_of[choice]; });
    const Matrix weights = rig.random(kTokens, choices, 0.5, 0.5), residual = rig.random(kTokens, width);
    const Matrix x = rig.random(rows, 2 * width, 4), d_out = rig.random(rows, width);
    const Routing routing{{}, rig.input(weights, DType::kF32), rig.input(row_of).matrix(kTokens, choices), {}, {}};

    const WeightedSwiGlu forward{rig.output(rows, width), rig.input(x), routing};
    rig->experts().weighted_swiglu(forward);
    const Tensor d_x = rig.in_out(x), d_weights = rig.output(kTokens, choices, DType::kF32);
    rig->experts().weighted_swiglu_backward({d_x, d_weights, rig.input(d_out), d_x, routing});
    const Tensor total = rig.output(kTokens, width), with_residual = rig.in_out(residual);
    rig->experts().sum_choices({total, rig.input(d_out), routing.rows});
    rig->experts().sum_choices({with_residual, rig.input(d_out), routing.rows, with_residual});
    if (!rig.first_run()) return;

    const auto weighed = [&](const Matrix& each) {
      return tabulate(rows, width, [&](int64_t row, int64_t col) { return weights[choice_of[row]] * each(row, col); });
    };
    const Matrix activated = reference::activate(Activation::kSwiGlu, x);
    rig.expect("out", forward.out, weighed(activated));
    rig.expect("d_x", d_x, reference::activate_backward(Activation::kSwiGlu, weighed(d_out), x));
    rig.expect("d_weights", d_weights, tabulate(rows, 1, [&](int64_t choice, int64_t) {
                 return sum(width, [&](int64_t i) { return d_out(row_of[choice], i) * activated(row_of[choice], i); });
               }));
    const auto sums = [&](int64_t terms) {
      return tabulate(kTokens, width, [&](int64_t token, int64_t col) {
        return sum(terms, [&](int64_t j) {
          return j < choices ? d_out(row_of[token * choices + j], col) : residual(token, col);
        });
      });
    };
    rig.expect("sum", total, sums(choices));
    rig.expect("sum with the residual", with_residual, sums(choices + 1));
  });
}

}  // namespace
}  // namespace trainer::test
