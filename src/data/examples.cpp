#include "data/examples.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/array_examples.h"
#include "data/array_file.h"
#include "data/csv_examples.h"
#include "data/listing.h"
#include "data/mds_examples.h"
#include "storage/mds.h"
#include "storage/remote.h"

namespace trainer {
namespace {

constexpr std::pair<std::string_view, std::string_view> kRefusedFormats[] = {
    {".xlsx", "save it as CSV"},
    {".xls", "save it as CSV"},
    {".ods", "save it as CSV"},
    {".parquet", "save it as CSV"},
    {".json", "save it as CSV"},
    {".jsonl", "save it as CSV"},
    {".npz", "unzip it, and name its .npy files"},
    {".mds", "name the folder with its index.json"}};

struct ExampleFile {
  std::string name;
  std::shared_ptr<ExampleSource> source;
};

using EntryFiles = std::vector<ExampleFile>;

// Tells formats apart, and opens each with its reader.
class ExampleOpener {
 public:
  ExampleOpener(const DataOptions& options, const ExampleRules& rules, std::vector<std::string>& notes)
      : downloads_{options.cache, options.cache_bytes}, rules_(rules), notes_(notes) {}

  std::vector<EntryFiles> open(std::string_view key, std::span<const DataOptions::Entry> entries) {
    std::vector<EntryFiles> opened;
    for (const DataOptions::Entry& entry : entries) {
      opened.push_back(at_place(key, [&] {
        EntryFiles files = entry.labels.empty() ? open_alone(entry.path) : open_with_labels(entry);
        if (files.empty()) throw InputError("{} holds no example", without_secrets(entry.path));
        for (const ExampleFile& file : files) compare_columns(file);
        return files;
      }));
    }
    return opened;
  }

 private:
  EntryFiles open_alone(const std::string& pattern) const {
    EntryFiles files;
    const auto [mds_sets, paths] = list_data(pattern);
    for (const std::string& location : mds_sets) {
      const auto mds = std::make_shared<const MdsReader>(location, downloads_);
      if (mds->size() > 0) files.push_back({without_secrets(location), open_mds_examples(mds, rules_, notes_)});
    }
    for (const fs::path& path : paths) files.push_back({path, open_file(path)});
    return files;
  }

  std::unique_ptr<ExampleSource> open_file(const fs::path& path) const {
    if (ArrayFile::is_at(path)) return open_array_examples(path, std::nullopt, rules_);
    for (const auto& [extension, advice] : kRefusedFormats) {
      if (extension_of(path) != extension) continue;
      throw InputError("{}: examples cannot be read from a {} file; {}", path.string(), extension, advice);
    }
    return open_csv_examples(path, rules_, notes_);
  }

  // Patterns pair their files in order.
  EntryFiles open_with_labels(const DataOptions::Entry& entry) const {
    if (rules_.options.autoencode) throw InputError(R"(with data.autoencode, an entry takes no "labels")");
    const auto refuse_path = [](const std::string& path) {
      throw InputError(R"({} is no IDX or .npy file, so it takes no "labels"; CSV and MDS have data.label_column)",
                       path);
    };
    if (MdsReader::is_at(entry.path)) refuse_path(without_secrets(entry.path));
    const std::vector<fs::path> inputs = list_files(entry.path);
    const std::vector<fs::path> labels = list_files(entry.labels);
    if (inputs.size() != labels.size()) {
      throw InputError("{} is {}, and {} is {}", entry.path, counted(std::ssize(inputs), "file"), entry.labels,
                       counted(std::ssize(labels), "file"));
    }
    EntryFiles files;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!ArrayFile::is_at(inputs[i])) refuse_path(inputs[i]);
      files.push_back({inputs[i], open_array_examples(inputs[i], labels[i], rules_)});
    }
    return files;
  }

  // Inputs count by their place, so columns in another order would be misread without a sign.
  void compare_columns(const ExampleFile& file) {
    const std::vector<std::string> names = file.source->column_names();
    // An array in one column is not to be compared with many columns of numbers.
    const auto& [first_file, first_names] =
        first_with_columns_.try_emplace(names.size(), file.name, names).first->second;
    for (size_t i = 0; i < names.size(); ++i) {
      if (lower_case(names[i]) == lower_case(first_names[i])) continue;
      throw InputError(R"({} has the column "{}" where {} has "{}")", file.name, names[i], first_file, first_names[i]);
    }
  }

  CacheOptions downloads_;
  const ExampleRules& rules_;
  std::vector<std::string>& notes_;
  std::map<size_t, std::pair<std::string, std::vector<std::string>>> first_with_columns_;  // by their number
};

std::vector<std::string> class_names_in(const std::vector<EntryFiles>& entries) {
  std::set<std::string> names;
  for (const EntryFiles& files : entries) {
    for (const ExampleFile& file : files) names.merge(file.source->class_names());
  }
  return {names.begin(), names.end()};
}

// A set to evaluate on may lack a class, so on its own it cannot say which number a name had in training.
std::vector<std::string> class_names_of_past_run(const DataOptions& options, const std::vector<EntryFiles>& eval,
                                                 int64_t outputs, ExampleOpener& opener) {
  std::vector<std::string> names = class_names_in(eval);
  if (names.empty()) return names;
  if (!options.train.empty())
    return class_names_in(opener.open("data.train, for the names of the classes", options.train));
  if (std::ssize(names) >= LabelCoding::most_classes(outputs)) return names;
  throw InputError("data.eval has only some of the model's classes, {}; give data.classes or data.train",
                   some_of(names));
}

std::vector<Dataset> code_labels(std::string_view key, const std::vector<EntryFiles>& entries,
                                 const std::shared_ptr<const LabelCoding>& coding) {
  std::vector<Dataset> datasets(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    for (const ExampleFile& file : entries[i]) {
      at_place(key, [&] { file.source->code_labels(coding); });
      datasets[i].add(file.source);
    }
  }
  return datasets;
}

void check_autoencoder(const ExampleRules& rules) {
  if (!rules.options.classes.empty()) throw InputError("data.classes: with data.autoencode there are no classes");
  if (rules.shape.inputs == rules.shape.outputs) return;
  throw InputError("data.autoencode: the model has {} and {}; it needs as many of each",
                   counted(rules.shape.inputs, "input"), counted(rules.shape.outputs, "output"));
}

}  // namespace

Corpus open_examples(const DataOptions& options, bool for_training, const ExampleShape& shape,
                     std::optional<int64_t> eval_limit, std::vector<std::string>& notes) {
  const ExampleRules rules{options.examples, shape};
  if (rules.options.autoencode) check_autoencoder(rules);
  ExampleOpener opener(options, rules, notes);
  const std::vector<EntryFiles> train = opener.open("data.train", training_entries(options, for_training));
  const std::vector<EntryFiles> eval = opener.open("data.eval", options.eval);

  std::vector<std::string> classes = rules.options.classes;
  const bool are_listed = !classes.empty();
  if (!are_listed) {
    classes = train.empty() ? class_names_of_past_run(options, eval, shape.outputs, opener) : class_names_in(train);
    if (!classes.empty())
      notes.push_back(fmt::format("the {} classes, from 0, are {}", classes.size(), some_of(classes)));
  }
  const auto coding =
      at_place(are_listed      ? "data.classes"
               : train.empty() ? "data.eval"
                               : "data.train",
               [&] { return std::make_shared<const LabelCoding>(shape.outputs, rules.label_is_class(), classes); });
  const std::vector<Dataset> train_rows = code_labels("data.train", train, coding);
  return assemble_corpus(options, for_training, train_rows, code_labels("data.eval", eval, coding), eval_limit);
}

}  // namespace trainer
