#pragma once
namespace trainer {
class Objectives {
 public:
  virtual ~Objectives() = default;
};
}  // namespace trainer
