#include "tests/kernels/reference.h"

#include <algorithm>
#include <numbers>

namespace trainer::test::reference {
namespace {

Matrix standardized(const Matrix& x, const Matrix& moments) {
  return tabulate(x.rows, x.cols, [&](int64_t n, int64_t c) { return (x(n, c) - moments(n, 0)) * moments(n, 1); });
}

Real sigmoid(Real x) { return x.value < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x)); }

const Real kGeluScale = stored(std::sqrt(2 / std::numbers::pi), DType::kF32);
const Real kGeluCubic = stored(0.044715, DType::kF32);
Real gelu_tanh(Real x) { return tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

// Consecutive heads of every token, one to a row.
struct HeadRange {
  int64_t first;
  int64_t count;
  int64_t size;

  Matrix take(const Matrix& qkv) const {
    return tabulate(qkv.rows * count, size, [&](int64_t r, int64_t i) { return qkv(r / count, column(r, i)); });
  }
  void put(Matrix& qkv, const Matrix& heads) const {
    for (int64_t r = 0; r < heads.rows; ++r) {
      for (int64_t i = 0; i < size; ++i) qkv(r / count, column(r, i)) = heads(r, i);
    }
  }
  int64_t column(int64_t row, int64_t i) const { return (first + row % count) * size + i; }
};

HeadRange queries_of(const Heads& heads) { return {0, heads.query, heads.size}; }
HeadRange keys_of(const Heads& heads) { return {heads.query, heads.key_value, heads.size}; }

Matrix turned(const Rotary& rotary, const Matrix& qkv, double direction) {
  const int64_t half = rotary.angles.cols / 2;
  return tabulate(qkv.rows, qkv.cols, [&](int64_t n, int64_t c) {
    const int64_t i = c % rotary.heads.size;
    if (c >= rotary.heads.rotated_width() || i >= 2 * half) return qkv(n, c);
    const Real cosine = rotary.angles(rotary.positions[n], i % half);
    const Real sine = direction * rotary.angles(rotary.positions[n], half + i % half).value;
    return qkv(n, c) * cosine + (i < half ? -qkv(n, c + half) : qkv(n, c - half)) * sine;
  });
}

Matrix between_norm_and_turn(const Rotary& rotary, const Matrix& qkv, const Matrix& weight) {
  const bool is_partial = rotary.angles && rotary.angles.cols < rotary.heads.size;
  return weight && is_partial ? stored(qkv, rotary.dtype) : qkv;
}

Matrix gain_of(const Rotary& rotary, const Matrix& weight) {
  if (rotary.weight_offset == 0) return weight;
  return tabulate(weight.rows, 1, [&](int64_t i, int64_t) { return rotary.weight_offset + weight[i]; });
}

Real log_sum_exp(const Real* scores, int64_t count) {
  double peak = scores[0].value;
  for (int64_t i = 1; i < count; ++i) peak = std::max(peak, scores[i].value);
  return peak + log(sum(count, [&](int64_t i) { return exp(scores[i] - peak); }));
}

// What one head of one token attends to.
struct Gaze {
  int64_t first_token;
  int64_t count;
  int64_t query;  // this and the next two are columns of `qkv`
  int64_t key;
  int64_t value;
  std::vector<Real> weights;
  std::vector<Real> slopes;  // of the soft cap, if there is one

  Gaze(const CausalAttention& attention, const Matrix& qkv, int64_t token, int64_t head)
      : first_token(token - attention.positions[token]) {
    if (attention.window > 0) first_token = std::max(first_token, token - attention.window + 1);
    count = token - first_token + 1;
    weights.resize(count);
    const Heads& heads = attention.heads;
    query = head * heads.size;
    key = heads.out_width() + head / (heads.query / heads.key_value) * heads.size;
    value = key + heads.key_value * heads.size;
    for (int64_t j = 0; j < count; ++j) {
      weights[j] = attention.scale *
                   sum(heads.size, [&](int64_t i) { return qkv(token, query + i) * qkv(first_token + j, key + i); });
      if (attention.soft_cap == 0) continue;
      const Real level = tanh(weights[j] / attention.soft_cap);
      slopes.push_back(1 - level * level);
      weights[j] = soft_capped(weights[j], attention.soft_cap);
    }
    const Real normalizer = log_sum_exp(weights.data(), count);
    for (Real& weight : weights) weight = exp(weight - normalizer);
  }
};

}  // namespace

Matrix transposed(const Matrix& x) {
  return tabulate(x.cols, x.rows, [&](int64_t r, int64_t c) { return x(c, r); });
}

Matrix column_sums(const Matrix& x) {
  return tabulate(x.cols, 1, [&](int64_t c, int64_t) { return sum(x.rows, [&](int64_t r) { return x(r, c); }); });
}

Matrix add_to_rows(const Matrix& x, const Matrix& bias) {
  return bias ? tabulate(x.rows, x.cols, [&](int64_t r, int64_t c) { return x(r, c) + bias[c]; }) : x;
}

Matrix gather(const Matrix& table, const Indices& indices) {
  return tabulate(std::ssize(indices), table.cols, [&](int64_t n, int64_t c) { return table(indices[n], c); });
}

Matrix scatter(const Matrix& d_out, const Indices& indices, int64_t table_rows) {
  std::vector<Sum> sums(table_rows * d_out.cols);
  for (int64_t i = 0; i < d_out.size(); ++i) sums[indices[i / d_out.cols] * d_out.cols + i % d_out.cols] += d_out[i];
  return tabulate(table_rows, d_out.cols, [&](int64_t r, int64_t c) { return sums[r * d_out.cols + c]; });
}

Matrix linear(const Matrix& x, const Matrix& weight, const Matrix& bias) {
  return tabulate(x.rows, weight.rows, [&](int64_t n, int64_t o) {
    return sum(x.cols + (bias ? 1 : 0), [&](int64_t i) { return i < x.cols ? x(n, i) * weight(o, i) : bias[o]; });
  });
}

Matrix dropout(const Matrix& x, const Dropout& settings, const Indices& places) {
  if (settings.rate == 0) return x;
  return tabulate(x.rows, x.cols, [&](int64_t n, int64_t c) {
    const bool kept = Dropout::keeps(random_bits(settings.key, places[n]), c, settings.threshold());
    return kept ? x(n, c) / (Real(1) - settings.rate) : 0;
  });
}

Matrix Norm::moments(const Matrix& x) const {
  Matrix result(x.rows, 2);
  for (int64_t n = 0; n < x.rows; ++n) {
    const Real mean = kind == NormKind::kRms ? 0 : sum(x.cols, [&](int64_t c) { return x(n, c); }) / x.cols;
    const Real variance = sum(x.cols, [&](int64_t c) { return (x(n, c) - mean) * (x(n, c) - mean); }) / x.cols;
    result(n, 0) = mean;
    result(n, 1) = 1 / sqrt(variance + eps);
  }
  return result;
}

Matrix Norm::forward(const Matrix& x, const Matrix& weight, const Matrix& bias) const {
  const Matrix unit = standardized(x, moments(x));
  return add_to_rows(tabulate(x.rows, x.cols, [&](int64_t n, int64_t c) { return unit(n, c) * weight[c]; }), bias);
}

Norm::Gradients Norm::backward(const Matrix& d_out, const Matrix& x, const Matrix& weight) const {
  const Matrix saved = moments(x);
  const Matrix unit = standardized(x, saved);
  Matrix d_x(x.rows, x.cols);
  for (int64_t n = 0; n < x.rows; ++n) {
    const auto d_unit = [&](int64_t c) { return d_out(n, c) * weight[c]; };
    const Real shift = kind == NormKind::kRms ? 0 : sum(x.cols, d_unit) / x.cols;
    const Real stretch = sum(x.cols, [&](int64_t c) { return d_unit(c) * unit(n, c); }) / x.cols;
    for (int64_t c = 0; c < x.cols; ++c) d_x(n, c) = (d_unit(c) - shift - unit(n, c) * stretch) * saved(n, 1);
  }
  return {d_x, column_sums(tabulate(x.rows, x.cols, [&](int64_t n, int64_t c) { return d_out(n, c) * unit(n, c); }))};
}

Matrix activate(Activation kind, const Matrix& x) {
  const int64_t width = is_gated(kind) ? x.cols / 2 : x.cols;
  return tabulate(x.rows, width, [&](int64_t n, int64_t c) {
    if (kind == Activation::kGelu) return 0.5 * x(n, c) * (1 + gelu_tanh(x(n, c)));
    if (kind == Activation::kGeGlu) return 0.5 * x(n, c) * (1 + gelu_tanh(x(n, c))) * x(n, width + c);
    if (kind == Activation::kRelu) return x(n, c).value > 0 ? x(n, c) : Real(0);
    if (kind == Activation::kTanh) return tanh(x(n, c));
    if (kind == Activation::kSigmoid) return sigmoid(x(n, c));
    return x(n, c) * sigmoid(x(n, c)) * x(n, width + c);
  });
}

Matrix activate_backward(Activation kind, const Matrix& d_out, const Matrix& x) {
  const int64_t width = d_out.cols;
  return tabulate(x.rows, x.cols, [&](int64_t n, int64_t c) {
    const Real z = x(n, c % width);
    if (kind == Activation::kRelu) return z.value > 0 ? d_out(n, c) : Real(0);
    if (kind == Activation::kTanh) return d_out(n, c) * (1 - tanh(z) * tanh(z));
    if (kind == Activation::kSigmoid) return d_out(n, c) * sigmoid(z) * (1 - sigmoid(z));
    if (kind == Activation::kGelu || kind == Activation::kGeGlu) {
      const Real t = gelu_tanh(z);
      if (c >= width) return d_out(n, c - width) * 0.5 * z * (1 + t);
      const Real d_gate = kind == Activation::kGelu ? d_out(n, c) : d_out(n, c) * x(n, width + c);
      return d_gate * 0.5 * (1 + t + z * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCubic * z * z));
    }
    const Real s = sigmoid(z);
    return c < width ? d_out(n, c) * x(n, width + c) * s * (1 + z * (1 - s)) : d_out(n, c - width) * z * s;
  });
}

Matrix Rotary::forward(const Matrix& qkv, const Matrix& q_weight, const Matrix& k_weight) const {
  Matrix normed = qkv;
  const auto normalize = [&](HeadRange range, const Matrix& weight) {
    if (weight) range.put(normed, Norm{NormKind::kRms, eps}.forward(range.take(qkv), gain_of(*this, weight)));
  };
  normalize(queries_of(heads), q_weight);
  normalize(keys_of(heads), k_weight);
  return turned(*this, between_norm_and_turn(*this, normed, q_weight), 1);
}

Rotary::Gradients Rotary::backward(const Matrix& d_out, const Matrix& qkv, const Matrix& q_weight,
                                   const Matrix& k_weight) const {
  Matrix d_qkv = between_norm_and_turn(*this, turned(*this, d_out, -1), q_weight);
  const auto through_norm = [&](HeadRange range, const Matrix& weight) {
    if (!weight) return Matrix();
    const Norm::Gradients norm =
        Norm{NormKind::kRms, eps}.backward(range.take(d_qkv), range.take(qkv), gain_of(*this, weight));
    range.put(d_qkv, norm.d_x);
    return norm.d_weight;
  };
  const Matrix d_q_weight = through_norm(queries_of(heads), q_weight);
  const Matrix d_k_weight = through_norm(keys_of(heads), k_weight);
  return {d_qkv, d_q_weight, d_k_weight};
}

Real soft_capped(Real score, float cap) { return cap > 0 ? cap * tanh(score / cap) : score; }

Matrix CausalAttention::forward(const Matrix& qkv) const {
  Matrix out(qkv.rows, heads.out_width());
  for (int64_t token = 0; token < qkv.rows; ++token) {
    for (int64_t head = 0; head < heads.query; ++head) {
      const Gaze gaze(*this, qkv, token, head);
      for (int64_t i = 0; i < heads.size; ++i) {
        out(token, gaze.query + i) = sum(gaze.count, [&](int64_t j) {
          return stored(gaze.weights[j], dtype) * qkv(gaze.first_token + j, gaze.value + i);
        });
      }
    }
  }
  return out;
}

Matrix CausalAttention::backward(const Matrix& d_out, const Matrix& qkv) const {
  const Matrix out = stored(forward(qkv), dtype);
  std::vector<Sum> sums(qkv.size());
  const auto d_qkv = [&](int64_t token, int64_t column) -> Sum& { return sums[token * qkv.cols + column]; };
  for (int64_t token = 0; token < qkv.rows; ++token) {
    for (int64_t head = 0; head < heads.query; ++head) {
      const Gaze gaze(*this, qkv, token, head);
      const auto along_d_out = [&](const Real* vector) {
        return sum(heads.size, [&](int64_t i) { return d_out(token, gaze.query + i) * vector[i]; });
      };
      const Real mean = along_d_out(&out(token, gaze.query));
      for (int64_t j = 0; j < gaze.count; ++j) {
        const int64_t other = gaze.first_token + j;
        const Real weight = stored(gaze.weights[j], dtype);
        const Real d_capped = weight * (along_d_out(&qkv(other, gaze.value)) - mean) * scale;
        const Real d_score = stored(soft_cap > 0 ? d_capped * gaze.slopes[j] : d_capped, dtype);
        for (int64_t i = 0; i < heads.size; ++i) {
          d_qkv(token, gaze.query + i) += d_score * qkv(other, gaze.key + i);
          d_qkv(other, gaze.key + i) += d_score * qkv(token, gaze.query + i);
          d_qkv(other, gaze.value + i) += weight * d_out(token, gaze.query + i);
        }
      }
    }
  }
  return tabulate(qkv.rows, qkv.cols, d_qkv);
}

Matrix Classifier::losses(const Matrix& logits) const {
  return tabulate(logits.rows, 1, [&](int64_t n, int64_t) -> Real {
    if (targets[n] == kNoTarget) return 0;
    const Real spread = smoothing == 0 ? 0 : smoothing * sum(vocab, [&](int64_t v) { return logits(n, v); }) / vocab;
    const Real normalizer = log_sum_exp(&logits(n, 0), vocab);
    const Real loss = normalizer - (Real(1) - smoothing) * logits(n, targets[n]) - spread;
    return z_loss == 0 ? loss : loss + z_loss * normalizer * normalizer;
  });
}

Matrix Classifier::gradient(const Matrix& logits, float scale) const {
  Matrix result(logits.rows, logits.cols);
  for (int64_t n = 0; n < logits.rows; ++n) {
    if (targets[n] == kNoTarget) continue;
    const Real normalizer = log_sum_exp(&logits(n, 0), vocab);
    for (int64_t v = 0; v < vocab; ++v) {
      const Real label = Real(smoothing) / vocab + (v == targets[n] ? Real(1) - smoothing : 0);
      const Real probability = exp(logits(n, v) - normalizer);
      result(n, v) = ((z_loss == 0 ? probability : probability * (1 + 2 * z_loss * normalizer)) - label) * scale;
    }
  }
  return result;
}

OptimizerState update(const Update& settings, OptimizerState state, const Matrix& gradient, double norm) {
  const Update& s = settings;
  const Real ratio = s.clip_norm / (stored(norm, DType::kF32) + 1e-6);
  const Real clip = s.clip_norm > 0 && ratio.value < 1 ? ratio : 1;
  for (int64_t i = 0; i < state.weights.size(); ++i) {
    Real& weight = state.weights[i];
    if (s.rule == UpdateRule::kAdamW) {
      const Real g = gradient[i] * clip;
      Real& mean = state.first_moment[i];
      Real& square = state.second_moment[i];
      mean = s.beta1 * mean + (Real(1) - s.beta1) * g;
      square = s.beta2 * square + (Real(1) - s.beta2) * g * g;
      weight = weight * (1 - Real(s.lr) * s.weight_decay) -
               Real(s.lr) / s.correction1 * mean / (sqrt(square) / sqrt(Real(s.correction2)) + s.eps);
    } else if (s.rule == UpdateRule::kSgd) {
      Real g = gradient[i] * clip + s.weight_decay * weight;
      if (state.first_moment) {
        Real& velocity = state.first_moment[i];
        velocity = s.beta1 * velocity + g;
        g = s.nesterov ? g + s.beta1 * velocity : velocity;
      }
      weight = weight - s.lr * g;
    }
    if (state.average) state.average[i] = state.average[i] + (weight - state.average[i]) * s.average_rate;
  }
  return state;
}

}  // namespace trainer::test::reference
