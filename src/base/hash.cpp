#include "base/hash.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <new>

namespace trainer {

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

Hasher& Hasher::add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Hasher& Hasher::add(int64_t number) { return add({reinterpret_cast<const char*>(&number), sizeof number}); }

Hasher& Hasher::add_sample_of(std::string_view bytes) {
  constexpr size_t kParts = 64;
  constexpr size_t kPartBytes = 4096;
  add(static_cast<int64_t>(bytes.size()));
  if (bytes.size() <= kWholeUpTo) return add(bytes);
  for (size_t part = 0; part <= kParts; ++part) {
    add(bytes.substr((bytes.size() - kPartBytes) * part / kParts, kPartBytes));
  }
  return *this;
}

uint64_t Hasher::value() const { return XXH3_64bits_digest(state_.get()); }

std::string Hasher::digest() const { return fmt::format("{:016x}", value()); }

}  // namespace trainer
