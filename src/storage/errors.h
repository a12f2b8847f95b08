// The failures after which a download is worth another try.
#pragma once

#include "base/error.h"

namespace trainer {

// The bytes are not what they should be.
class Damaged : public InputError {
 public:
  using InputError::InputError;
};

// The server or the network failed.
class Unavailable : public Error {
 public:
  using Error::Error;
};

}  // namespace trainer
