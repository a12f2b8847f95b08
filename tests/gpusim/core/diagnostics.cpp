#include "core/diagnostics.h"

#include <unistd.h>

#include <cinttypes>
#include <cstdio>

namespace gpusim {
namespace {
thread_local const Activity* innermost = nullptr;
}

std::string hex(uint64_t value) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%" PRIx64, value);
  return text;
}

Activity::Activity() : outer_(innermost) { innermost = this; }
Activity::~Activity() { innermost = outer_; }

void print_diagnostic(std::string_view kind, const std::string& message) {
  std::string text = concat("gpusim: ", kind, ": ", message, "\n");
  for (const Activity* activity = innermost; activity; activity = activity->outer()) {
    text += concat("  in ", activity->describe(), "\n");
  }
  std::fputs(text.c_str(), stderr);
}

// No destructors run: they would call back into a simulator that stopped halfway through an operation.
void end_process(int status, std::string_view kind, const std::string& message) {
  std::fflush(stdout);
  print_diagnostic(kind, message);
  _exit(status);
}

}  // namespace gpusim

// Every function of the real libraries that is not implemented here leads to this one.
extern "C" [[noreturn]] void gpusim_missing_function(const char* name) { gpusim::unsupported("the function ", name); }
