// Numbers that know how far an fp32 computation of them may stray.
//
// The reference is computed in double precision, and each step also adds, to first order, the error that the same step
// could make in fp32. So a tolerance follows from the sizes and values of its case, and no test chooses one.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "kernels/tensor.h"

namespace trainer::test {

// A whole unit in the last place for each step, where rounding makes half of one: a back end may order a formula
// differently, and a GPU's fast division is not correctly rounded.
inline constexpr double kStepError = 0x1p-23;
inline constexpr double kFunctionError = 4 * kStepError;

struct Real {
  double value = 0;
  double error = 0;

  Real(double exact = 0, double bound = 0) : value(exact), error(bound) {}
};

inline Real step(double value, double inherited, double own = kStepError) {
  return {value, inherited + own * std::abs(value)};
}

inline Real operator-(Real a) { return {-a.value, a.error}; }
inline Real operator+(Real a, Real b) { return step(a.value + b.value, a.error + b.error); }
inline Real operator-(Real a, Real b) { return a + -b; }
inline Real operator*(Real a, Real b) {
  return step(a.value * b.value, std::abs(a.value) * b.error + std::abs(b.value) * a.error + a.error * b.error);
}
inline Real operator/(Real a, Real b) {
  const double quotient = a.value / b.value;
  return step(quotient, (a.error + std::abs(quotient) * b.error) / std::abs(b.value), 2 * kStepError);
}
inline Real sqrt(Real a) {
  const double root = std::sqrt(a.value);
  return step(root, std::sqrt(a.value + a.error) - root, 2 * kStepError);
}
// Hardware has powers of two, so the argument is scaled, and rounded, once more. Subnormal results may become zero.
inline Real exp(Real a) {
  const double power = std::exp(a.value);
  if (power == 0) return {0, 0x1p-125};
  return step(power, power * (a.error + kStepError * std::abs(a.value)) + 0x1p-125, kFunctionError);
}
inline Real log(Real a) { return step(std::log(a.value), a.error / a.value + kFunctionError, kFunctionError); }
inline Real tanh(Real a) {
  const double value = std::tanh(a.value);
  return {value, (1 - value * value) * a.error + kFunctionError};
}

// After a trip through memory of this type.
inline Real stored(Real a, DType dtype) { return step(a.value, a.error, dtype == DType::kBf16 ? 0x1p-8 : 0x1p-24); }

// A sum in any order. Its n roundings are independent, so their total grows as the root of n.
class Sum {
 public:
  void operator+=(Real term) {
    total_.value += term.value;
    total_.error += term.error;
    magnitude_ += std::abs(term.value);
    ++count_;
  }
  operator Real() const { return {total_.value, total_.error + std::sqrt(count_) * kStepError * magnitude_}; }

 private:
  Real total_;
  double magnitude_ = 0;
  double count_ = 0;
};

template <class Term>
Real sum(int64_t count, const Term& term) {
  Sum total;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

// As for a tensor, a vector has one column, and a default-made matrix is absent.
struct Matrix {
  int64_t rows = 0;
  int64_t cols = 1;
  std::vector<Real> elements;

  Matrix() = default;
  Matrix(int64_t row_count, int64_t col_count) : rows(row_count), cols(col_count), elements(rows * cols) {}

  explicit operator bool() const { return rows > 0; }
  int64_t size() const { return rows * cols; }
  Real& operator[](int64_t index) { return elements[index]; }
  const Real& operator[](int64_t index) const { return elements[index]; }
  Real& operator()(int64_t row, int64_t col) { return elements[row * cols + col]; }
  const Real& operator()(int64_t row, int64_t col) const { return elements[row * cols + col]; }
};

template <class Element>
Matrix tabulate(int64_t rows, int64_t cols, const Element& element) {
  Matrix result(rows, cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) result(row, col) = element(row, col);
  }
  return result;
}

// An absent `b` counts as zero.
inline Matrix operator+(Matrix a, const Matrix& b) {
  for (int64_t i = 0; i < b.size(); ++i) a[i] = a[i] + b[i];
  return a;
}

inline Matrix stored(Matrix a, DType dtype) {
  for (Real& element : a.elements) element = stored(element, dtype);
  return a;
}

}  // namespace trainer::test
