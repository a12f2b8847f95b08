#pragma once

#include "data/source.h"
#include "storage/numbers.h"

namespace trainer {

struct NpyHeader {
  static constexpr std::string_view kMagic = "\x93NUMPY";

  // Takes it off a file's bytes, and leaves the elements. Errors name no place.
  static NpyHeader take(std::string_view& bytes);

  // Null unless the elements are integers, reals or booleans.
  const NumberType* type() const;
  bool is_big_endian() const { return type_name.starts_with('>'); }

  std::string_view type_name;  // such as "<f4"
  std::vector<int64_t> shape;
  bool is_fortran_order = false;
};

// A NumPy array of token ids: one dimension is a stream, two are rows.
std::unique_ptr<TokenSource> open_npy(const fs::path& path, const ReadContext& context);

}  // namespace trainer
