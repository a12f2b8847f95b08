#pragma once

#include <string>
#include <system_error>

namespace trainer {

// Standard output, whose reader must not keep a job from stopping: mpirun reads no more once it has passed a signal on,
// and a pager reads only as far as it shows.
class Console {
 public:
  // Waits for the reader, unless the job has been asked to stop. Prints nothing more after that, or after an error.
  void print(std::string text);
  const std::error_code& error() const { return error_; }

 private:
  std::error_code error_;
  bool is_abandoned_ = false;
};

}  // namespace trainer
