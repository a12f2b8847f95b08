#include "data/corpus.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"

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

CorpusFiles::CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes)
    : options_(std::move(options)), for_training_(for_training) {
  const CacheOptions downloads{options_.cache, options_.cache_bytes};
  if (for_training || options_.held_out > 0) {
    if (options_.train.empty()) throw InputError("data.train is missing. Name a file, a folder or a pattern.");
    for (const auto& entry : options_.train)
      at_place("data.train", [&] { train_.emplace_back(std::vector{entry.path}, downloads, notes); });
  }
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
  if (rows.size() == 0) throw InputError("data.eval: it holds out all of {}", files.name());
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
  Corpus corpus;
  NamedRows eval;
  for (size_t i = 0; i < train_.size(); ++i) {
    const Dataset rows = at_place("data.train", [&] { return train_[i].open(cache, reading); });
    int64_t held = 0;
    if (options_.held_out > 0) {
      held = std::max<int64_t>(1, std::llround(options_.held_out * static_cast<double>(rows.size())));
      rows_named("", eval).add(rows, rows.size() - held, held);
    }
    if (!for_training_) continue;
    corpus.train.add(training_samples(train_[i], first_of(rows, rows.size() - held), reading.notes),
                     options_.train[i].weight);
  }
  for (size_t i = 0; i < eval_.size(); ++i) {
    const Dataset rows = at_place("data.eval", [&] { return eval_[i].open(cache, reading); });
    rows_named(options_.eval[i].name, eval).add(rows, 0, rows.size());
  }
  for (const auto& [name, rows] : eval) {
    Dataset limited = first_of(rows, eval_limit.value_or(rows.size()));
    if (!limited.has_targets())
      throw InputError("data.eval: no sample{} has a target", name.empty() ? "" : " of " + name);
    corpus.eval.emplace_back(EvalSet{name}).samples.add(Samples(std::move(limited)));
  }
  return corpus;
}

}  // namespace trainer
