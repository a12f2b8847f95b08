// Expands compressed bytes as they come, from a file or from the network.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace trainer {

enum class Compression : uint8_t { kNone, kGzip, kZstd };

// Failures are thrown as Damaged, and begin with `origin`.
class Decoder {
 public:
  static std::unique_ptr<Decoder> make(Compression compression, const std::string& origin);

  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  // Takes bytes off `input`, and returns how many it has put in `output`, which must not be empty. Returns 0 only when
  // it needs more input.
  size_t decode(std::string_view& input, std::span<char> output);
  // Refuses input that has ended inside a member or frame.
  void finish() const;

 protected:
  struct Progress {
    size_t consumed;
    size_t produced;
    bool at_boundary;
  };

  explicit Decoder(std::string origin) : origin_(std::move(origin)) {}
  [[noreturn]] void refuse(std::string_view why) const;

 private:
  virtual Progress step(std::string_view input, std::span<char> output) = 0;

  std::string origin_;
  bool at_boundary_ = true;
};

}  // namespace trainer
