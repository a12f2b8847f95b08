// The two ways in which a command fails. The type decides the exit status.
#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace trainer {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitBadInput = 2;

// Something went wrong while running: a device, a disk, a peer or the arithmetic.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// The command, config, environment or data is wrong. The message names the key, or the file and line.
class InputError : public Error {
 public:
  using Error::Error;
};

inline int exit_status(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kExitBadInput : kExitFailure;
}

// Tells the user something that is no error. Only rank 0 should.
inline void note(std::string_view text) { std::fputs(fmt::format("note: {}\n", text).c_str(), stderr); }

}  // namespace trainer
