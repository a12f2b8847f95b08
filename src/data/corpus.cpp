#include "data/corpus.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "storage/remote.h"

namespace trainer {
namespace {

using NamedRows = std::vector<std::pair<std::string, Dataset>>;

Dataset& rows_named(const std::string& name, NamedRows& sets) {
  const auto found = std::ranges::find(sets, name, &NamedRows::value_type::first);
  return (found != sets.end() ? *found : sets.emplace_back(name, Dataset{})).second;
}

Dataset first_of(const Dataset& rows, int64_t count) {
  Dataset part;
  part.add(rows, 0, count);
  return part;
}

}  // namespace

std::span<const DataOptions::Entry> training_entries(const DataOptions& options, bool for_training) {
  if (!for_training && options.held_out == 0) return {};
  if (options.train.empty()) throw InputError("data.train is missing. Name a file, a folder or a pattern.");
  return options.train;
}

Corpus assemble_corpus(const DataOptions& options, bool for_training, const std::vector<Dataset>& train,
                       const std::vector<Dataset>& eval, std::optional<int64_t> eval_limit,
                       const std::function<Samples(size_t, Dataset)>& to_samples) {
  Corpus corpus;
  NamedRows sets;
  for (size_t i = 0; i < train.size(); ++i) {
    const Dataset& rows = train[i];
    int64_t held = 0;
    if (options.held_out > 0) {
      held = std::max<int64_t>(1, std::llround(options.held_out * static_cast<double>(rows.size())));
      rows_named("", sets).add(rows, rows.size() - held, held);
    }
    if (!for_training) continue;
    if (held == rows.size())
      throw InputError("data.eval: it holds out all of {}", without_secrets(options.train[i].path));
    Dataset kept = first_of(rows, rows.size() - held);
    corpus.train.add(to_samples ? to_samples(i, std::move(kept)) : Samples(std::move(kept)), options.train[i].weight);
  }
  for (size_t i = 0; i < eval.size(); ++i) rows_named(options.eval[i].name, sets).add(eval[i], 0, eval[i].size());
  for (const auto& [name, rows] : sets) {
    Dataset limited = first_of(rows, eval_limit.value_or(rows.size()));
    if (!limited.has_targets())
      throw InputError("data.eval: no sample{} has a target", name.empty() ? "" : " of " + name);
    corpus.eval.emplace_back(EvalSet{name}).samples.add(Samples(std::move(limited)));
  }
  return corpus;
}

CorpusFiles::CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes)
    : options_(std::move(options)), for_training_(for_training) {
  const CacheOptions downloads{options_.cache, options_.cache_bytes};
  for (const auto& entry : training_entries(options_, for_training))
    at_place("data.train", [&] { train_.emplace_back(std::vector{entry.path}, downloads, notes); });
  for (const auto& entry : options_.eval)
    at_place("data.eval", [&] { eval_.emplace_back(std::vector{entry.path}, downloads, notes); });
}

Content CorpusFiles::content() const {
  Content most = Content::kIds;
  for (const auto* sources : {&train_, &eval_}) {
    for (const SourceFiles& files : *sources) most = std::max(most, files.content());
  }
  return most;
}

std::optional<fs::path> CorpusFiles::prepared_with() const {
  for (const auto* sources : {&train_, &eval_}) {
    for (const SourceFiles& files : *sources) {
      if (files.prepared_with()) return files.prepared_with();
    }
  }
  return std::nullopt;
}

Samples CorpusFiles::training_samples(const SourceFiles& files, Dataset rows, std::vector<std::string>& notes) const {
  if (!rows.has_targets()) throw InputError("data.train: {}: no sample has a target", files.name());
  Samples samples(std::move(rows));
  if (!options_.pack) return samples;
  if (files.is_streamed()) {
    throw InputError("data.pack: packing needs every row at hand, and {} is remote or compressed", files.name());
  }
  samples.pack(options_.seq_len);
  if (samples.is_packed()) {
    notes.push_back(fmt::format("{}: packed {} into {}", files.name(), counted(samples.rows().size(), "row"),
                                counted(samples.size(), "sample")));
  }
  return samples;
}

Corpus CorpusFiles::open(const Tokenizer& tokenizer, const Reading& reading, std::optional<int64_t> eval_limit) const {
  const TokenCache cache{options_.cache / "tokens", tokenizer};
  const auto open_all = [&](std::string_view key, const std::vector<SourceFiles>& sources) {
    std::vector<Dataset> opened;
    opened.reserve(sources.size());
    for (const SourceFiles& files : sources)
      opened.push_back(at_place(key, [&] { return files.open(cache, reading); }));
    return opened;
  };
  const std::vector<Dataset> train = open_all("data.train", train_);
  return assemble_corpus(
      options_, for_training_, train, open_all("data.eval", eval_), eval_limit,
      [&](size_t entry, Dataset rows) { return training_samples(train_[entry], std::move(rows), reading.notes); });
}

}  // namespace trainer
