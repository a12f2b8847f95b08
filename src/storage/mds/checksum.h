// The hashes that an MDS index may give for a file, under the names of Python's hashlib and xxhash.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace trainer {

class Checksum {
 public:
  struct Algorithm {
    std::string_view name;
    std::unique_ptr<Checksum> (*start)();
  };

  // The quickest first.
  static std::span<const Algorithm> algorithms();
  // Null if there is no such algorithm.
  static std::unique_ptr<Checksum> start(std::string_view name);

  virtual ~Checksum() = default;
  virtual void add(std::string_view bytes) = 0;
  // The digest in lower-case hexadecimal.
  virtual std::string finish() = 0;
};

}  // namespace trainer
