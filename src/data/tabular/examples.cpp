#include "data/tabular/examples.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "base/url.h"
#include "data/tabular/example_source.h"
#include "storage/mds/reader.h"

namespace trainer {
namespace {

constexpr std::pair<std::string_view, std::string_view> kRefusedFormats[] = {
    {".xlsx", "save it as CSV"},
    {".xls", "save it as CSV"},
    {".ods", "save it as CSV"},
    {".parquet", "save it as CSV"},
    {".arrow", "save it as CSV"},
    {".json", "save it as CSV"},
    {".jsonl", "save it as CSV"},
    {".npz", "unzip it, and name its .npy files"},
    {".mds", "name the folder with its index.json"}};

struct ExampleFile {
  std::string name;
  std::shared_ptr<ExampleSource> source;
};

using EntryFiles = std::vector<ExampleFile>;

// The patterns of inputs and labels pair their files in order.
Listing list_examples(const DataOptions::Entry& entry) {
  Listing listing = list_data(entry.path);
  listing.files = without_descriptions(std::move(listing.files));
  if (entry.labels.empty()) return listing;
  const auto refuse_path = [](const std::string& path) {
    throw InputError(R"({} is no IDX or .npy file, so it takes no "labels"; CSV and MDS have data.label_column)", path);
  };
  if (!listing.mds_sets.empty()) refuse_path(without_secrets(entry.path));
  listing.labels = without_descriptions(list_files(entry.labels));
  if (listing.files.size() != listing.labels.size()) {
    throw InputError("{} is {}, and {} is {}", entry.path, counted(std::ssize(listing.files), "file"), entry.labels,
                     counted(std::ssize(listing.labels), "file"));
  }
  for (const fs::path& path : listing.files) {
    if (!is_array_file(path)) refuse_path(path);
  }
  return listing;
}

// Tells formats apart, and opens each with its reader.
class ExampleOpener {
 public:
  ExampleOpener(const DataOptions& options, const ExampleRules& rules, const std::optional<ExampleSchema>& of_model,
                std::vector<std::string>& notes)
      : downloads_{options.cache, options.cache_bytes}, rules_(rules), notes_(notes) {
    if (of_model) known_.push_back(of_model->columns);
  }

  std::vector<EntryFiles> open(std::string_view key, const std::vector<DataOptions::Entry>& entries,
                               const std::vector<Listing>& listings) {
    std::vector<EntryFiles> opened;
    for (size_t i = 0; i < listings.size(); ++i) {
      opened.push_back(at_place(key, [&] { return open_entry(listings[i]); }));
      if (opened.back().empty()) throw InputError("{}: {} holds no example", key, without_secrets(entries[i].path));
    }
    return opened;
  }

 private:
  EntryFiles open_entry(const Listing& listing) {
    if (rules_.options.autoencode && !listing.labels.empty())
      throw InputError(R"(with data.autoencode, an entry takes no "labels")");
    EntryFiles files;
    const auto add = [&](std::string name, std::unique_ptr<ExampleSource> source) {
      remember(source->columns());
      files.push_back({std::move(name), std::move(source)});
    };
    for (const std::string& location : listing.mds_sets) {
      const auto mds = std::make_shared<const MdsReader>(location, downloads_);
      if (mds->size() > 0) add(without_secrets(location), open_mds_examples(mds, rules_, known_, notes_));
    }
    for (size_t i = 0; i < listing.files.size(); ++i) {
      const fs::path& path = listing.files[i];
      add(path, listing.labels.empty() ? open_file(path) : open_array_examples(path, listing.labels[i], rules_));
    }
    return files;
  }

  std::unique_ptr<ExampleSource> open_file(const fs::path& path) const {
    if (is_array_file(path)) return open_array_examples(path, std::nullopt, rules_);
    for (const auto& [extension, advice] : kRefusedFormats) {
      if (extension_of(path) != extension) continue;
      throw InputError("{}: examples cannot be read from a {} file; {}", path.string(), extension, advice);
    }
    return open_csv_examples(path, rules_, known_, notes_);
  }

  // The first table of each kind decides for those that follow.
  void remember(const ColumnRoles& columns) {
    const auto is_alike = [&](const ColumnRoles& known) {
      return known.inputs.size() == columns.inputs.size() && known.has_names() == columns.has_names();
    };
    if (std::ranges::none_of(known_, is_alike)) known_.push_back(columns);
  }

  CacheOptions downloads_;
  const ExampleRules& rules_;
  std::vector<std::string>& notes_;
  std::vector<ColumnRoles> known_;
};

std::vector<ExampleFile> files_of(const std::vector<EntryFiles>& entries) {
  std::vector<ExampleFile> all;
  for (const EntryFiles& files : entries) all.insert(all.end(), files.begin(), files.end());
  return all;
}

std::vector<std::string> class_names_in(const std::vector<EntryFiles>& entries) {
  std::set<std::string> names;
  for (const ExampleFile& file : files_of(entries)) names.merge(file.source->class_names());
  return {names.begin(), names.end()};
}

// For a model that does not list its classes. A set to evaluate on may lack one, so on its own it cannot say which
// number a name had in training.
std::vector<std::string> class_names_of_past_run(const DataOptions& options, const std::vector<EntryFiles>& eval,
                                                 int64_t outputs, ExampleOpener& opener) {
  std::vector<std::string> names = class_names_in(eval);
  if (names.empty()) return names;
  if (!options.train.empty()) {
    constexpr const char* kKey = "data.train, for the names of the classes";
    std::vector<Listing> listings(options.train.size());
    at_place(kKey, [&] { std::ranges::transform(options.train, listings.begin(), list_examples); });
    return class_names_in(opener.open(kKey, options.train, listings));
  }
  if (std::ssize(names) >= LabelCoding::most_classes(outputs)) return names;
  throw InputError("data.eval has only some of the model's classes, {}; give data.classes or data.train",
                   some_of(names));
}

std::vector<EntryRows> code_labels(std::string_view key, const std::vector<EntryFiles>& entries,
                                   const std::shared_ptr<const LabelCoding>& coding) {
  std::vector<EntryRows> datasets(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    for (const ExampleFile& file : entries[i]) {
      at_place(key, [&] { file.source->code_labels(coding); });
      datasets[i].rows.add(file.source);
    }
  }
  return datasets;
}

void check_autoencoder(const ExampleRules& rules) {
  if (!rules.options.classes.empty()) throw InputError("data.classes: with data.autoencode there are no classes");
  if (rules.options.standardize && rules.shape.label_is_class)
    throw InputError("data.standardize: with data.autoencode it needs mse, since a cross-entropy takes only 0 to 1");
  if (rules.shape.inputs == rules.shape.outputs) return;
  throw InputError("data.autoencode: the model has {} and {}; it needs as many of each",
                   counted(rules.shape.inputs, "input"), counted(rules.shape.outputs, "output"));
}

constexpr std::string_view kHowToStartAnew = R"(to give the model other data, remove "data" from its config.json)";

// Where the options are silent the model decides, and they may not contradict it.
void hold_to(const ExampleSchema& model, ExampleOptions& options) {
  const auto same_class = [](const std::string& one, const std::string& other) {
    return label_of_text(one) == label_of_text(other);
  };
  if (options.classes.empty()) options.classes = model.classes;
  if (!model.classes.empty() && !std::ranges::equal(options.classes, model.classes, same_class)) {
    throw InputError("data.classes: the model's classes are {}. Leave the key out; {}", some_of(model.classes),
                     kHowToStartAnew);
  }
  if (!options.divide_by) options.divide_by = model.divide_by;
  if (options.standardize && !model.standardization) {
    throw InputError("data.standardize: the model's inputs were not standardized. Leave the key out; {}",
                     kHowToStartAnew);
  }
  options.standardize = model.standardization.has_value();
}

bool holds_fractions(const ExampleFile& file) { return file.source->input_type() == InputType::kFractions; }

// A model that was trained on fractions may be given what they were made from, and one that divided its inputs may be
// given them divided.
void refuse_other_divisor(const ExampleSchema& model, double divisor, const std::vector<ExampleFile>& files) {
  const bool is_other_form = model.input_type == InputType::kFractions
                                 ? model.divisor() == 1
                                 : divisor == 1 && std::ranges::all_of(files, holds_fractions);
  if (divisor == model.divisor() || is_other_form) return;
  throw InputError("data.divide_by: the model's inputs were divided by {}. Leave the key out; {}", model.divisor(),
                   kHowToStartAnew);
}

// Fractions beside other numbers may be chance, but not if they would reach the model at quite another size.
void refuse_other_sizes(const ExampleSchema& trained, const std::vector<ExampleFile>& files) {
  constexpr float kWidestRatio = 10;
  for (const ExampleFile& file : files) {
    if (holds_fractions(file) == (trained.input_type == InputType::kFractions)) continue;
    const auto [low, high] = std::minmax({file.source->largest_input(), trained.largest_input});
    if (low == 0 || high <= kWidestRatio * low) continue;
    throw InputError(
        "data.divide_by: the inputs of {} would reach {:.3g}, and those of the training data reach {:.3g}. Set it to "
        "what these must be divided by, which may be 1",
        file.name, file.source->largest_input(), trained.largest_input);
  }
}

// Pixels are divided by 255 in a file that stores them as bytes, and would not be in one that stores the same values in
// another type, or as text.
void refuse_mixed_scales(const std::optional<ExampleSchema>& of_model, const std::vector<ExampleFile>& files) {
  std::map<InputType, std::string> first_of_type;
  if (of_model) first_of_type.emplace(of_model->input_type, "the model's training data");
  for (const ExampleFile& file : files) first_of_type.emplace(file.source->input_type(), file.name);
  if (!first_of_type.contains(InputType::kBytes) || !first_of_type.contains(InputType::kNumbers)) return;
  throw InputError(
      "data.divide_by: {} has bytes, which are divided by 255, and {} has other numbers beyond 1, which are not. If "
      "both are on one scale, set it to {} for all",
      first_of_type[InputType::kBytes], first_of_type[InputType::kNumbers], of_model ? of_model->divisor() : 255);
}

// The last pixel of a table of images, whose label comes first, is always 0.
void refuse_constant_label(const std::vector<ExampleFile>& files) {
  std::set<Label> labels;
  std::set<std::vector<float>> examples;
  for (const ExampleFile& file : files) {
    if (file.source->columns().labels.empty()) return;  // an array's are not guessed
    file.source->add_variety(labels, examples);
  }
  if (labels.size() > 1 || examples.size() < 3) return;
  throw InputError(
      "data.train: {} is the same in every example, so it is hardly the label; name that in data.label_column",
      files.front().source->columns().labels.front().describe());
}

ExampleSchema schema_of(const std::vector<ExampleFile>& train, const ExampleOptions& options,
                        std::vector<std::string> classes, const std::optional<ExampleSchema>& of_model) {
  ExampleSchema schema = of_model.value_or(ExampleSchema{});
  schema.classes = std::move(classes);
  schema.is_autoencoder = options.autoencode;
  // The type goes with the divisor.
  if (schema.divide_by != options.divide_by && !train.empty()) schema.input_type = InputType::kFractions;
  schema.divide_by = options.divide_by;
  for (const ExampleFile& file : train) {
    const ColumnRoles columns = file.source->columns();
    if (schema.columns.inputs.empty() || (columns.has_names() && !schema.columns.has_names())) schema.columns = columns;
    schema.input_type = std::max(schema.input_type, file.source->input_type());
    schema.largest_input = std::max(schema.largest_input, file.source->largest_input());
  }
  return schema;
}

void refuse_other_scales(const ExampleSchema& model, std::optional<double> given_divisor,
                         const std::vector<ExampleFile>& files) {
  given_divisor ? refuse_other_divisor(model, *given_divisor, files) : refuse_other_sizes(model, files);
}

void standardize(const std::vector<ExampleFile>& files, const Standardization& standardization) {
  const auto shared = std::make_shared<const Standardization>(standardization);
  for (const ExampleFile& file : files) file.source->standardize(shared);
}

}  // namespace

ExampleCorpus open_examples(DataOptions options, bool for_training, const ExampleShape& shape,
                            const std::optional<ExampleSchema>& of_model, std::optional<int64_t> eval_limit,
                            std::vector<std::string>& notes, const std::optional<Standardization>& of_run) {
  const std::optional<double> given_divisor = options.examples.divide_by;
  if (of_model) hold_to(*of_model, options.examples);
  const ExampleRules rules{options.examples, shape, options.encoding};
  if (rules.options.autoencode) check_autoencoder(rules);
  const CorpusListing listing(options, for_training, list_examples, notes);
  ExampleOpener opener(options, rules, of_model, notes);
  const std::vector<EntryFiles> train = opener.open("data.train", options.train, listing.train);
  const std::vector<EntryFiles> eval = opener.open("data.eval", options.eval, listing.eval);

  std::vector<std::string> classes = rules.options.classes;
  const bool are_listed = !classes.empty();
  // A model that was trained on numbers has no names for its classes, and their byte order would be a guess.
  if (!are_listed && !of_model) {
    classes = train.empty() ? class_names_of_past_run(options, eval, shape.outputs, opener) : class_names_in(train);
    if (!classes.empty())
      notes.push_back(fmt::format("the {} classes, from 0, are {}", classes.size(), some_of(classes)));
  }
  const auto coding =
      at_place(are_listed      ? "data.classes"
               : train.empty() ? "data.eval"
                               : "data.train",
               [&] { return std::make_shared<const LabelCoding>(shape.outputs, rules.label_is_class(), classes); });
  const std::vector<EntryRows> train_rows = code_labels("data.train", train, coding);
  const std::vector<EntryRows> eval_rows = code_labels("data.eval", eval, coding);

  const std::vector<ExampleFile> train_files = files_of(train), all_files = files_of({train_files, files_of(eval)});
  ExampleSchema schema = schema_of(train_files, rules.options, std::move(classes), of_model);
  if (!rules.options.divide_by) refuse_mixed_scales(of_model, all_files);
  if (of_model) refuse_other_scales(*of_model, given_divisor, all_files);
  if (!of_model && !given_divisor) refuse_other_sizes(schema, files_of(eval));
  if (for_training && rules.options.label_columns.empty()) refuse_constant_label(train_files);
  Corpus corpus = assemble_corpus(options, for_training, train_rows, eval_rows, eval_limit, notes);
  if (rules.options.standardize && !schema.standardization) {
    if (!for_training) throw InputError("data.standardize: the model has no mean and deviation of its inputs");
    // The weights have learnt with these, so they stay if the data changes. Rows that are held out have no part in
    // them.
    const bool goes_on = of_run && std::ssize(of_run->mean) == shape.inputs;
    schema.standardization =
        goes_on ? *of_run : at_place("data.train", [&] { return Standardization::of(corpus.train, shape.inputs); });
  }
  if (schema.standardization) standardize(all_files, *schema.standardization);
  return {std::move(corpus), std::move(schema)};
}

Dataset open_inputs(DataOptions options, const ExampleShape& shape, const std::optional<ExampleSchema>& of_model,
                    std::vector<std::string>& notes) {
  const std::optional<double> given_divisor = options.examples.divide_by;
  hold_to(of_model.value_or(ExampleSchema{}), options.examples);
  const ExampleRules rules{options.examples, shape, options.encoding, /*is_for_predicting=*/true};
  std::vector<Listing> listings(options.eval.size());
  at_place("--data", [&] { std::ranges::transform(options.eval, listings.begin(), list_examples); });
  const std::vector<EntryFiles> entries =
      ExampleOpener(options, rules, of_model, notes).open("--data", options.eval, listings);
  Dataset examples;
  for (const EntryRows& entry : code_labels("--data", entries, /*coding=*/nullptr))
    examples.add(entry.rows, 0, entry.rows.size());
  const std::vector<ExampleFile> files = files_of(entries);
  if (!rules.options.divide_by) refuse_mixed_scales(of_model, files);
  if (of_model) refuse_other_scales(*of_model, given_divisor, files);
  if (of_model && of_model->standardization) standardize(files, *of_model->standardization);
  return examples;
}

}  // namespace trainer
