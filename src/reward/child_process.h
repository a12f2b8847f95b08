#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace trainer {

// A program with pipes for its standard input and output, and our standard error. It has a process group of its own,
// so the terminal's Ctrl-C does not reach it; and that group ends with this object or this process, however that ends.
class ChildProcess {
 public:
  // The program is looked for in PATH, and gets this environment without the keys to S3. Throws InputError, with the
  // reason alone, if it cannot be started.
  explicit ChildProcess(const std::vector<std::string>& arguments);
  // Closes its input, and gives it a moment to finish.
  ~ChildProcess();

  // Waits up to `patience` until the program can take some of `input` or has said something, and then takes from the
  // one and appends to `output` what can be moved at once. False if its output has ended.
  bool exchange(std::string_view& input, std::string& output, std::chrono::milliseconds patience);
  // "exited with status 3", if it has ended or does within `patience`.
  std::optional<std::string> ending(std::chrono::milliseconds patience);

 private:
  struct Pipe {
    Pipe();
    Descriptor reading_end;
    Descriptor writing_end;
  };

  // Its leader does nothing but kill the group when a pipe from this process closes. Unlike a parent-death signal,
  // that reaches the programs that a script has started too.
  class Group {
   public:
    Group();
    ~Group();

    pid_t id() const { return leader_; }

   private:
    Pipe lifeline_;
    pid_t leader_;
  };

  Group group_;
  Pipe input_;  // its reading end stays open here too, so that writing never raises SIGPIPE
  Pipe output_;
  pid_t pid_;
  std::optional<std::string> ending_;
};

}  // namespace trainer
