// Token ids as they lie in a file. Each binary format is a header in front of this.
#pragma once

#include <cstring>
#include <optional>

#include "data/source.h"

namespace trainer {

// The formats are little-endian, as every machine that trains is, and promise no alignment.
template <class T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

struct IdType {
  std::string_view name;  // NumPy's
  int64_t size;
  int64_t (*decode)(const char*);

  // Null if no integer type has that name.
  static const IdType* named(std::string_view name);
};

struct IdArray {
  std::string origin;
  MappedFile file;
  std::string_view bytes;  // within the file
  const IdType* type = nullptr;
  std::optional<int64_t> row_length;  // without it, the ids are one stream
  std::string digest;                 // of all the ids, if that is known without reading them

  [[noreturn]] void refuse(std::string_view why) const;
  // Refuses the file unless it holds just as many ids as `promiser` says.
  void require_count(uint64_t count, std::string_view promiser) const;
};

std::unique_ptr<Source> open_ids(IdArray array, const Reading& reading);

}  // namespace trainer
