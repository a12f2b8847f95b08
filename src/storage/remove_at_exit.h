#pragma once

#include <system_error>
#include <utility>

#include "base/files.h"

namespace trainer {

// Removes a file or a whole folder when it goes out of scope, unless that has been renamed by then. So a failure leaves
// nothing half written behind.
class RemoveAtExit {
 public:
  explicit RemoveAtExit(fs::path path) : path_(std::move(path)) {}
  RemoveAtExit(const RemoveAtExit&) = delete;
  RemoveAtExit& operator=(const RemoveAtExit&) = delete;
  ~RemoveAtExit() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

 private:
  fs::path path_;
};

}  // namespace trainer
