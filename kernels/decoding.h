// The operations that generating text needs beyond those of a forward pass.
#pragma once

namespace trainer {

class Decoding {
 public:
  virtual ~Decoding() = default;
};

}  // namespace trainer
