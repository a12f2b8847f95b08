// XXH3, for checksums of files and fingerprints of data and of the program.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace trainer {

class Hasher {
 public:
  static constexpr size_t kWholeUpTo = 32 << 20;

  Hasher();

  Hasher& add(std::string_view bytes);
  Hasher& add(int64_t number);
  // Adds the length and, of more than kWholeUpTo bytes, only evenly spaced parts: a huge file must open at once.
  Hasher& add_sample_of(std::string_view bytes);
  // Unlike std::hash, it is the same in every process and every build.
  uint64_t value() const;
  // The same as sixteen hexadecimal digits, as `xxhsum -H3` prints them.
  std::string digest() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// Tells this binary, with the libraries for matrix products that it has loaded, from any other. Installing or stripping
// it changes nothing.
std::string build_id();

}  // namespace trainer
