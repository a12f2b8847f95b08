#pragma once

#include <system_error>
#include <utility>

#include "base/files.h"

namespace trainer {

// For a file that is written under one name and renamed when it is whole: a failure leaves nothing behind.
class RemoveAtExit {
 public:
  explicit RemoveAtExit(fs::path path) : path_(std::move(path)) {}
  RemoveAtExit(const RemoveAtExit&) = delete;
  RemoveAtExit& operator=(const RemoveAtExit&) = delete;
  ~RemoveAtExit() {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }

 private:
  fs::path path_;
};

}  // namespace trainer
