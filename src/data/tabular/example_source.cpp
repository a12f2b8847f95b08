#include "data/tabular/example_source.h"

#include <cmath>

#include "base/error.h"
#include "base/text.h"

namespace trainer {

void ExampleRules::add_inputs(std::span<const double> values, bool are_bytes, std::vector<float>& inputs) const {
  const double divisor = options.divide_by.value_or(are_bytes ? 255 : 1);
  for (const double value : values) {
    inputs.push_back(static_cast<float>(value / divisor));
    if (!std::isfinite(inputs.back())) throw InputError("an input is {}, which is no finite float32", value);
    if (options.autoencode && shape.label_is_class && !is_probability(inputs.back())) {
      throw InputError(
          "an input is {}, and a cross-entropy needs 0 to 1; data.divide_by scales inputs, and mse takes any",
          inputs.back());
    }
  }
}

void ExampleRules::require_inputs(int64_t count, std::string_view advice) const {
  if (count == shape.inputs) return;
  throw InputError("an example has {}, and the model takes {}{}", counted(count, "input"), with_commas(shape.inputs),
                   advice);
}

void ExampleSource::code_labels(std::shared_ptr<const LabelCoding> coding) {
  // Enough for most files whole, and little enough that a huge one opens at once. The rest is checked as it is read.
  constexpr int64_t kInputsToCheck = 1 << 24;
  coding_ = std::move(coding);
  for (int64_t index = 0; index < at_hand(); ++index) {
    at_place([&] { return place(index); },
             [&] {
               if (index * rules_.shape.inputs < kInputsToCheck) {
                 for (const float input : inputs(index)) largest_input_ = std::max(largest_input_, std::abs(input));
               }
               if (rules_.reads_labels()) coding_->answers(label(index));
             });
  }
}

InputType ExampleSource::input_type() const {
  if (has_bytes()) return InputType::kBytes;
  const auto one_divided = static_cast<float>(1 / rules_.options.divide_by.value_or(1));
  return largest_input_ <= one_divided ? InputType::kFractions : InputType::kNumbers;
}

void ExampleSource::add_variety(std::set<Label>& labels, std::set<std::vector<float>>& examples) const {
  for (int64_t next = 0; next <= at_hand() && labels.size() < 2; ++next) {
    const int64_t index = next < at_hand() ? next : size() - 1;
    labels.insert(label(index));
    if (examples.size() < 3) examples.insert(inputs(index));
  }
}

void ExampleSource::append(int64_t index, Batch& batch) const {
  at_place([&] { return place(index); },
           [&] {
             std::vector<float> features = inputs(index);
             if (standardization_) standardization_->apply(features);
             batch.add_example(features, rules_.reads_labels() ? coding_->answers(label(index)) : features);
           });
}

void ExampleSource::identify(Hasher& hasher) const {
  identify_values(hasher);
  coding_->identify(hasher);
}

}  // namespace trainer
