// Each operation in its plainest form, slowly and in double precision. Optional arguments may be absent matrices.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/operations.h"
#include "tests/kernels/real.h"

namespace trainer::test {

using Indices = std::vector<int32_t>;

namespace reference {

Matrix transposed(const Matrix& x);
Matrix column_sums(const Matrix& x);
Matrix add_to_rows(const Matrix& x, const Matrix& bias);

Matrix gather(const Matrix& table, const Indices& indices);
Matrix scatter(const Matrix& d_out, const Indices& indices, int64_t table_rows);

Matrix linear(const Matrix& x, const Matrix& weight, const Matrix& bias = {});

Matrix dropout(const Matrix& x, const Dropout& settings, const Indices& places);

struct Norm {
  NormKind kind;
  float eps;

  struct Gradients {
    Matrix d_x;
    Matrix d_weight;
  };
  Matrix moments(const Matrix& x) const;
  Matrix forward(const Matrix& x, const Matrix& weight, const Matrix& bias = {}) const;
  Gradients backward(const Matrix& d_out, const Matrix& x, const Matrix& weight) const;
};

Matrix activate(Activation kind, const Matrix& x);
Matrix activate_backward(Activation kind, const Matrix& d_out, const Matrix& x);

struct Rotary {
  Heads heads;
  Indices positions;
  Matrix angles;
  float eps;
  float weight_offset = 0;
  DType dtype = DType::kF32;  // a GPU stores heads between their norm and a rotation of only a part

  struct Gradients {
    Matrix d_qkv;
    Matrix d_q_weight;
    Matrix d_k_weight;
  };
  Matrix forward(const Matrix& qkv, const Matrix& q_weight, const Matrix& k_weight) const;
  Gradients backward(const Matrix& d_out, const Matrix& qkv, const Matrix& q_weight, const Matrix& k_weight) const;
};

Real soft_capped(Real score, float cap);

struct CausalAttention {
  Heads heads;
  Indices positions;
  float scale;
  DType dtype;  // tensor cores take the softmax's weights and their gradients in the run's type
  int64_t window = 0;
  float soft_cap = 0;

  Matrix forward(const Matrix& qkv) const;
  Matrix backward(const Matrix& d_out, const Matrix& qkv) const;
};

struct Classifier {
  Indices targets;
  int64_t vocab;
  float smoothing;
  float z_loss = 0;

  Matrix losses(const Matrix& logits) const;  // one for each token
  Matrix gradient(const Matrix& logits, float scale) const;
};

struct OptimizerState {
  Matrix weights;
  Matrix first_moment;
  Matrix second_moment;
  Matrix average;
};

// Of `settings`, only the numbers are read.
OptimizerState update(const Update& settings, OptimizerState state, const Matrix& gradient, double norm);

}  // namespace reference
}  // namespace trainer::test
