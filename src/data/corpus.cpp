#include "data/corpus.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

DataOptions::Entry read_entry(const Section& data, std::string_view key, const Json& value) {
  const auto text = [&](const Json& part) {
    if (!part.is_string() || part.get<std::string>().empty()) {
      data.refuse(key, fmt::format("expected a path or a list of paths, not {}", quote(part)));
    }
    return part.get<std::string>();
  };
  if (!value.is_object()) return {text(value), ""};
  DataOptions::Entry entry;
  for (const auto& [field, part] : value.items()) {
    if (field == "path") {
      entry.path = text(part);
    } else if (field == "name" && key == "eval") {
      entry.name = text(part);
    } else if (field == "weight") {
      data.refuse(key, "\"weight\" is not supported: each source counts by its size");
    } else {
      data.refuse(key, fmt::format("unknown key {} in an entry, which takes \"path\"{}", quote(field),
                                   key == "eval" ? " and \"name\"" : ""));
    }
  }
  if (entry.path.empty()) data.refuse(key, fmt::format("the entry {} has no \"path\"", quote(value)));
  return entry;
}

std::vector<DataOptions::Entry> read_entries(const Section& data, std::string_view key, const Json& value) {
  if (value.is_null()) return {};
  if (!value.is_array()) return {read_entry(data, key, value)};
  std::vector<DataOptions::Entry> entries;
  for (const Json& element : value) entries.push_back(read_entry(data, key, element));
  return entries;
}

// Puts the key before any complaint about its files.
template <class Read>
auto under_key(std::string_view key, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError("{}: {}", key, error.what());
  }
}

Dataset open_entry(std::string_view key, const SourceFiles& files, const Reading& reading) {
  Dataset samples;
  for (const auto& source : under_key(key, [&] { return files.open(reading); })) samples.add(source);
  if (samples.size() == 0) {
    throw InputError("{}: {} holds no sample; one takes a row, or data.seq_len + 1 = {} tokens", key, files.pattern(),
                     reading.seq_len + 1);
  }
  return samples;
}

Dataset& set_named(const std::string& name, std::vector<EvalSet>& sets) {
  const auto found = std::ranges::find(sets, name, &EvalSet::name);
  return found != sets.end() ? found->samples : sets.emplace_back(EvalSet{name, {}}).samples;
}

}  // namespace

DataOptions read_data_options(Section data) {
  DataOptions options;
  options.train = read_entries(
      data, "train", data.any("train", "null", "A file, folder or pattern, or a list of them. Training needs it."));
  const Json eval = data.any("eval", "null",
                             "The same forms, where an entry may be `{\"path\", \"name\"}`; or a fraction, which holds "
                             "out that last part of each training source.");
  if (eval.is_number()) {
    options.held_out = eval.get<double>();
    if (!(options.held_out > 0 && options.held_out < 1)) data.refuse("eval", "a fraction must be above 0 and below 1");
  } else {
    options.eval = read_entries(data, "eval", eval);
  }
  options.seq_len = data.required<int64_t>("seq_len", "The most tokens in a sample.", kSize);
  options.tokenizer = data.choice("tokenizer", "auto", {"auto", "bytes"},
                                  "`auto` is the model's own if it has one, else `bytes` if text is read.");
  options.shuffle = data.get("shuffle", true, "Whether each epoch has a random order of its own.");
  options.keep_tail =
      data.choice("tail", "keep", {"keep", "drop"}, "What becomes of an epoch's short last step.") == "keep";
  return options;
}

CorpusFiles::CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes)
    : options_(std::move(options)), for_training_(for_training) {
  if (for_training || options_.held_out > 0) {
    if (options_.train.empty()) throw InputError("data.train is missing. Name a file, a folder or a pattern.");
    for (const auto& entry : options_.train) under_key("data.train", [&] { train_.emplace_back(entry.path, notes); });
  }
  for (const auto& entry : options_.eval) under_key("data.eval", [&] { eval_.emplace_back(entry.path, notes); });
}

bool CorpusFiles::has_text() const {
  return std::ranges::any_of(train_, &SourceFiles::is_text) || std::ranges::any_of(eval_, &SourceFiles::is_text);
}

Corpus CorpusFiles::open(const Reading& reading, std::optional<int64_t> eval_limit) const {
  Corpus corpus;
  for (const SourceFiles& files : train_) {
    const Dataset samples = open_entry("data.train", files, reading);
    int64_t held = 0;
    if (options_.held_out > 0) {
      held = std::max<int64_t>(1, std::llround(options_.held_out * static_cast<double>(samples.size())));
      set_named("", corpus.eval).add(samples, samples.size() - held, held);
    }
    corpus.train.add(samples, 0, samples.size() - held);
  }
  if (for_training_ && corpus.train.size() == 0) throw InputError("data.eval: it holds out all of data.train");
  if (for_training_ && !corpus.train.has_targets()) throw InputError("data.train: no sample has a target");

  for (size_t i = 0; i < eval_.size(); ++i) {
    const Dataset samples = open_entry("data.eval", eval_[i], reading);
    set_named(options_.eval[i].name, corpus.eval).add(samples, 0, samples.size());
  }
  for (EvalSet& set : corpus.eval) {
    Dataset limited;
    limited.add(set.samples, 0, eval_limit.value_or(set.samples.size()));
    if (!limited.has_targets()) {
      throw InputError("data.eval: no sample{} has a target", set.name.empty() ? "" : " of " + set.name);
    }
    set.samples = std::move(limited);
  }
  return corpus;
}

}  // namespace trainer
