// All that the file of an algorithm needs. Its class has a constructor that reads its options from a Section.
#pragma once

#include "base/error.h"
#include "config/recipe.h"
#include "train/algorithms.h"

namespace trainer {

template <class T>
AlgorithmMaker read_algorithm(Section& options) {
  return [as_read = T(options)] { return std::make_unique<T>(as_read); };
}

// For `set_up`: "algorithms: NAME needs ...".
inline void require(bool condition, std::string_view algorithm, std::string_view what) {
  if (!condition) throw InputError("algorithms: {} needs {}", algorithm, what);
}

}  // namespace trainer
