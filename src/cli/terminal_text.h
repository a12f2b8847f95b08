// Printing text from a model or a data set, which may hold escape sequences.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace trainer {

// As `printable`, but it keeps its lines.
inline std::string printable_lines(std::string_view text) {
  std::vector<std::string> lines = split(text, '\n');
  std::ranges::transform(lines, lines.begin(), printable);
  return joined(lines, "\n");
}

// Prints it at once. A file or a pipe gets it as it is, but it must not steer a terminal.
inline void show(std::string text) {
  if (isatty(STDOUT_FILENO) != 0) text = printable_lines(text);
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw Error("cannot write to standard output: {}", std::strerror(errno));
}

}  // namespace trainer
