// Counter-based random numbers: each value is a pure function of a key and a position, so it is the same on any rank,
// thread or device, and there is no generator state to save. All of it is constexpr so that GPU code can call it.
#pragma once

#include <cstdint>

namespace trainer {

// SplitMix64's output function.
constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// MurmurHash3's finaliser, for use where 64-bit products are slow.
constexpr uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

// The bits at `position` of the sequence named by `key`. They are themselves a good key for a sub-sequence.
constexpr uint64_t random_bits(uint64_t key, uint64_t position) {
  return mix64(key + mix64((position + 1) * 0x9e3779b97f4a7c15ULL));
}

// The numbers are part of what a seed means: never change one.
enum class Purpose : uint8_t {
  kInitialWeights = 1,
  kSampleOrder = 2,
  kDropout = 3,
  kMixup = 4,
  kSampling = 5,
  kFisher = 6,
  kEvalSplit = 7
};

constexpr uint64_t random_key(uint64_t seed, Purpose purpose) {
  return random_bits(mix64(seed), static_cast<uint64_t>(purpose));
}

}  // namespace trainer
