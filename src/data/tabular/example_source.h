// What each format of examples provides, and what they all share.
#pragma once

#include <set>
#include <span>

#include "data/tabular/example_schema.h"
#include "data/tabular/examples.h"
#include "data/tabular/labels.h"

namespace trainer {

class MdsReader;

struct ExampleRules {
  bool label_is_class() const { return shape.label_is_class || !options.classes.empty(); }
  bool reads_labels() const { return !options.autoencode && !is_for_predicting; }
  // Scales values, and appends them to an example's inputs. Errors name no place.
  void add_inputs(std::span<const double> values, bool are_bytes, std::vector<float>& inputs) const;
  void require_inputs(int64_t count, std::string_view advice = "") const;

  ExampleOptions options;
  ExampleShape shape;
  std::string encoding;
  bool is_for_predicting = false;
};

// Opening takes two steps, because the numbers of named classes follow from all training files together.
class ExampleSource : public Source {
 public:
  explicit ExampleSource(ExampleRules rules) : rules_(std::move(rules)) {}

  // The names of the classes that it has met so far; finding them reads nothing more.
  virtual std::set<std::string> class_names() const { return {}; }
  // Which columns are inputs and which are labels. An array has no columns.
  virtual ColumnRoles columns() const { return {}; }
  // The second step. It checks the labels that are at hand, and the first inputs.
  void code_labels(std::shared_ptr<const LabelCoding> coding);
  // From now on, `append` applies it.
  void standardize(std::shared_ptr<const Standardization> standardization) {
    standardization_ = std::move(standardization);
  }
  // These two describe the inputs that `code_labels` has checked.
  InputType input_type() const;
  float largest_input() const { return largest_input_; }
  // Adds the labels of the examples at hand and of the last, until there are two; and their inputs, until there are
  // three.
  void add_variety(std::set<Label>& labels, std::set<std::vector<float>>& examples) const;

  void append(int64_t index, Batch& batch) const final;
  std::optional<int64_t> common_length() const final { return 1; }
  void identify(Hasher& hasher) const final;

 protected:
  const ExampleRules& rules() const { return rules_; }

 private:
  // Errors from these two do not name the example: the caller puts `place` before them.
  virtual std::vector<float> inputs(int64_t index) const = 0;
  virtual Label label(int64_t index) const = 0;

  virtual bool has_bytes() const { return false; }
  virtual std::string place(int64_t index) const = 0;
  // How many examples, from the first on, can be read without fetching anything.
  virtual int64_t at_hand() const { return size(); }
  virtual void identify_values(Hasher& hasher) const = 0;

  ExampleRules rules_;
  std::shared_ptr<const LabelCoding> coding_;
  std::shared_ptr<const Standardization> standardization_;
  float largest_input_ = 0;
};

// Whether it is an IDX or .npy file. That goes by its first bytes, since IDX files have no extension of their own.
bool is_array_file(const fs::path& path);
// An IDX or .npy file of inputs, and another with a row for each of their labels.
std::unique_ptr<ExampleSource> open_array_examples(const fs::path& inputs, const std::optional<fs::path>& labels,
                                                   const ExampleRules& rules);

// A table with an example in each row. All of it is read at once, and held as float32.
std::unique_ptr<ExampleSource> open_csv_examples(const fs::path& path, const ExampleRules& rules,
                                                 std::span<const ColumnRoles> known, std::vector<std::string>& notes);

// An MDS data set, not empty, whose columns are arrays and scalars. They are read from its shards as they are needed.
std::unique_ptr<ExampleSource> open_mds_examples(std::shared_ptr<const MdsReader> mds, const ExampleRules& rules,
                                                 std::span<const ColumnRoles> known, std::vector<std::string>& notes);

}  // namespace trainer
