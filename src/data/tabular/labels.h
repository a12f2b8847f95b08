// From an example's label, as a file has it, to the answers that the model should give.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "base/hash.h"

namespace trainer {

// Numbers, or the name of a class.
using Label = std::variant<std::vector<double>, std::string>;

// In Unicode's composed form, so that an accent is the same however it was typed.
std::string class_name(std::string_view text);
// Text that is a number means that number, so that "1.0" and "1" are one class.
Label label_of_text(std::string_view text);

// A cross-entropy against any other answer has no minimum.
inline bool is_probability(float answer) { return answer >= 0 && answer <= 1; }

// Errors name no place: the caller adds it.
class LabelCoding {
 public:
  // `classes` are the labels in the order of the outputs. Unless one of them is a number, a number is itself.
  LabelCoding(int64_t outputs, bool label_is_class, std::vector<std::string> classes);

  // One output tells two classes apart.
  static int64_t most_classes(int64_t outputs) { return outputs == 1 ? 2 : outputs; }

  std::vector<float> answers(const Label& label) const;
  void identify(Hasher& hasher) const;

 private:
  int64_t class_of(const Label& label) const;

  int64_t outputs_;
  bool label_is_class_;
  std::vector<std::string> classes_;
  std::map<Label, int64_t> numbering_;
  bool lists_numbers_ = false;
};

// The first few, quoted, for messages.
std::string some_of(const std::vector<std::string>& names);

}  // namespace trainer
