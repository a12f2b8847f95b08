#include "data/tabular/labels.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "base/utf8.h"
#include "data/tabular/number_text.h"
#include "tokenize/unicode/normal_form.h"

namespace trainer {

std::string class_name(std::string_view text) {
  return first_invalid_utf8(text) ? std::string(text) : NormalForm{.composed = true}.apply(text);
}

Label label_of_text(std::string_view text) {
  if (const auto number = parse_finite(text)) return std::vector{*number};
  return class_name(text);
}

LabelCoding::LabelCoding(int64_t outputs, bool label_is_class, std::vector<std::string> classes)
    : outputs_(outputs), label_is_class_(label_is_class), classes_(std::move(classes)) {
  if (std::ssize(classes_) > most_classes(outputs_)) {
    throw InputError("there are {} classes, and the model has only {}: {}", with_commas(std::ssize(classes_)),
                     counted(outputs_, "output"), some_of(classes_));
  }
  for (const std::string& name : classes_) {
    const Label label = label_of_text(name);
    lists_numbers_ |= !std::holds_alternative<std::string>(label);
    if (!numbering_.emplace(label, std::ssize(numbering_)).second) throw InputError("{} is there twice", quote(name));
  }
}

std::vector<float> LabelCoding::answers(const Label& label) const {
  const auto* numbers = std::get_if<std::vector<double>>(&label);
  std::vector<float> answers;
  if (numbers != nullptr) {
    answers.assign(numbers->begin(), numbers->end());
    for (size_t i = 0; i < answers.size(); ++i) {
      if (!std::isfinite(answers[i])) throw InputError("the label has {}, which is no finite float32", (*numbers)[i]);
    }
    if (std::ssize(answers) == outputs_ && !lists_numbers_) {
      const auto bad = std::ranges::find_if_not(answers, is_probability);
      if (!label_is_class_ || bad == answers.end()) return answers;
      throw InputError(
          "the label has {}, and a cross-entropy needs 0 to 1; data.classes can list other labels, and mse takes any",
          *bad);
    }
    if (answers.size() != 1 || !label_is_class_) {
      throw InputError("the label has {}, and the model {}", counted(std::ssize(answers), "value"),
                       counted(outputs_, "output"));
    }
  }
  const int64_t number = class_of(label);
  if (outputs_ == 1) return {static_cast<float>(number)};
  answers.assign(outputs_, 0);
  answers[number] = 1;
  return answers;
}

int64_t LabelCoding::class_of(const Label& label) const {
  if (const auto found = numbering_.find(label); found != numbering_.end()) return found->second;
  if (const auto* name = std::get_if<std::string>(&label)) {
    if (!label_is_class_) throw InputError("the label {} is not a finite number", quote(*name));
    if (classes_.empty()) throw InputError("the label {} is a name; list all names in data.classes", quote(*name));
    throw InputError("the label {} is none of the classes, which are {}", quote(*name), some_of(classes_));
  }
  const double number = std::get<std::vector<double>>(label).front();
  if (lists_numbers_) throw InputError("the label {} is none of the classes, which are {}", number, some_of(classes_));
  if (number < 0 || number >= static_cast<double>(outputs_) || number != std::floor(number)) {
    throw InputError("the label {} is none of the model's classes, 0 to {}; data.classes can list other labels", number,
                     outputs_ - 1);
  }
  return static_cast<int64_t>(number);
}

void LabelCoding::identify(Hasher& hasher) const {
  for (const std::string& name : classes_) hasher.add(name).add("\n");
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 12;
  std::vector<std::string> shown;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i) shown.push_back(quote(names[i]));
  if (names.size() > kShown) shown.emplace_back("...");
  return joined(shown);
}

}  // namespace trainer
