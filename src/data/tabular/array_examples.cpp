#include "data/tabular/array_examples.h"

#include "base/error.h"
#include "base/text.h"
#include "data/tabular/array_file.h"

namespace trainer {
namespace {

class ArrayExamples final : public ExampleSource {
 public:
  ArrayExamples(const fs::path& inputs, const std::optional<fs::path>& labels, const ExampleRules& rules)
      : ExampleSource(rules), inputs_(inputs), name_(inputs_.name()) {
    at_place(name_, [&] { rules.require_inputs(inputs_.width()); });
    if (!labels) {
      if (rules.options.autoencode) return;
      throw InputError(R"({} has no labels; write the entry as {{"path": ..., "labels": ...}}, or set data.autoencode)",
                       name_);
    }
    const ArrayFile& file = labels_.emplace(*labels);
    if (file.rows() != size()) {
      throw InputError("{} has {}, and {} has {}", name_, counted(size(), "example"), file.name(),
                       counted(file.rows(), "label"));
    }
    name_ += " with " + file.name();
  }

  int64_t size() const override { return inputs_.rows(); }

  void add_unhashed(std::vector<UnhashedData>& parts) const override {
    inputs_.add_unhashed(parts);
    if (labels_) labels_->add_unhashed(parts);
  }

  void add_files_of(int64_t /*index*/, WatchedFiles& files) const override {
    inputs_.add_file(files);
    if (labels_) labels_->add_file(files);
  }

 private:
  std::vector<float> inputs(int64_t index) const override {
    std::vector<float> inputs;
    inputs.reserve(inputs_.width());
    rules().add_inputs(inputs_.row(index), has_bytes(), inputs);
    return inputs;
  }

  Label label(int64_t index) const override { return labels_ ? labels_->row(index) : Label(); }
  bool has_bytes() const override { return inputs_.has_bytes(); }
  std::string place(int64_t index) const override { return fmt::format("{}: example {}", name_, index); }

  void identify_values(Hasher& hasher) const override {
    inputs_.identify(hasher);
    if (labels_) labels_->identify(hasher);
  }

  ArrayFile inputs_;
  std::optional<ArrayFile> labels_;
  std::string name_;
};

}  // namespace

std::unique_ptr<ExampleSource> open_array_examples(const fs::path& inputs, const std::optional<fs::path>& labels,
                                                   const ExampleRules& rules) {
  return std::make_unique<ArrayExamples>(inputs, labels, rules);
}

}  // namespace trainer
