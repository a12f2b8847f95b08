// The ways in which a command fails. The type decides the exit status.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/printable.h"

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

// A signal came during long work that has nothing to save.
class Interrupted : public Error {
 public:
  Interrupted(int signal, std::string_view work) : Error("a signal came while {}", work), signal_(signal) {}
  int signal() const { return signal_; }

 private:
  int signal_;
};

// Puts a key, or a file and line, before the message of any InputError from `work`. `place` may be a function.
template <class Place, class Work>
auto at_place(const Place& place, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    if constexpr (std::is_invocable_v<Place>) {
      throw InputError("{}: {}", place(), error.what());
    } else {
      throw InputError("{}: {}", place, error.what());
    }
  }
}

inline int exit_status(const std::exception& error) {
  if (const auto* interrupted = dynamic_cast<const Interrupted*>(&error)) return 128 + interrupted->signal();
  return dynamic_cast<const InputError*>(&error) != nullptr ? kExitBadInput : kExitFailure;
}

// Tells the user something that is no error. Only rank 0 should.
inline void note(std::string_view text) { std::fputs(fmt::format("note: {}\n", printable(text)).c_str(), stderr); }

}  // namespace trainer
