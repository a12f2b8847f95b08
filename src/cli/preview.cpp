#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_tree.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/terminal_text.h"
#include "config/hub_inputs.h"
#include "data/sampling/loader.h"
#include "tokenize/tokenizer_files.h"
#include "train/description.h"

namespace trainer {
namespace {

using Ids = std::span<const int32_t>;

constexpr std::string_view kOpen = "⟦";
constexpr std::string_view kClose = "⟧";

// Of the sample at this place in the first epoch. A prompt has no targets yet.
std::vector<Row> rows_at(const Recipe& recipe, int64_t position) {
  const Mixture& mixture = recipe.corpus.train;
  const Mixture::Draw draw = mixture.draw(0, position, /*interleave=*/recipe.shuffle().has_value());
  const Samples& samples = mixture.sources()[draw.source];
  const PassOrder order = order_of_pass(mixture, draw.source, draw.number / samples.size(), recipe.shuffle());
  const int64_t index = order(draw.number % samples.size());
  if (has_rows(recipe.config.sample_kind())) return samples.rows_of(index);
  Batch batch;
  samples.append(index, batch);
  const std::vector<int32_t> ids = recipe.encode_prompt(json_tree(batch.record(0)));
  return {{ids, std::vector(ids.size(), kNoTarget)}};
}

// Token ids are trained on without loading the tokenizer, and a run may have none at all.
std::optional<Detokenizer> detokenizer_of(const Tokenizer& tokenizer) {
  const auto definition = tokenizer.files().find(kDefinitionFile);
  if (definition == tokenizer.files().end()) return std::nullopt;
  try {
    return Detokenizer(definition->second, tokenizer.name());
  } catch (const InputError& error) {
    note(fmt::format("ids are shown, since they cannot be turned into text: {}", error.what()));
    return std::nullopt;
  }
}

// Nothing comes before the first id, so it is never a target.
std::string with_targets_marked(Ids ids, Ids labels, const std::optional<Detokenizer>& detokenizer) {
  std::optional<Detokenizer::Stream> stream;
  if (detokenizer) stream.emplace(*detokenizer, SpecialTokens::kKeep);
  const auto is_target = [&](size_t i) { return i > 0 && i < ids.size() && labels[i] != kNoTarget; };
  std::string text;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!stream && i > 0) text += ' ';
    if (is_target(i) && !is_target(i - 1)) text += kOpen;
    text += stream ? stream->add(ids[i]) : std::to_string(ids[i]);
    if (is_target(i) && labels[i] != ids[i]) text += fmt::format("(label {})", labels[i]);
    if (stream && (is_target(i) != is_target(i + 1) || i + 1 == ids.size())) text += stream->flush();
    if (is_target(i) && !is_target(i + 1)) text += kClose;
  }
  return printable_lines(text);
}

void print_preview(Config config, const Arguments& arguments) {
  if (config.model.mlp) throw InputError("preview shows tokens, and an MLP has none; trainer plan describes its data");
  fetch_from_hub_without_weights(config);
  const Recipe recipe(std::move(config), Task::kTrain);
  std::ranges::for_each(recipe.notes, note);
  if (!arguments.json) fmt::print("{}targets are between {} and {}\n", describe_samples(recipe), kOpen, kClose);
  const std::optional<Detokenizer> detokenizer = arguments.json ? std::nullopt : detokenizer_of(recipe.tokenizer);
  const bool has_pairs = recipe.config.sample_kind() == SampleKind::kPairs;

  for (int64_t position = 0; position < std::min(arguments.samples, recipe.corpus.train.size()); ++position) {
    int64_t rows = 0;
    const auto print_row = [&](Ids ids, Ids labels) {
      const char* answer = rows++ == 0 ? "chosen" : "rejected";
      if (arguments.json) {
        fmt::print("{{\"event\":\"preview\",\"sample\":{},{}\"input_ids\":[{}],\"labels\":[{}]}}\n", position + 1,
                   has_pairs ? fmt::format(R"("answer":"{}",)", answer) : "", fmt::join(ids, ","),
                   fmt::join(labels, ","));
        return;
      }
      const int64_t targets = std::ssize(ids) - 1 - std::ranges::count(labels.subspan(1), kNoTarget);
      const std::string which = has_pairs ? fmt::format(", {}", answer) : rows > 1 ? fmt::format(", row {}", rows) : "";
      fmt::print("\n--- sample {}{}: {}, {}\n{}\n", position + 1, which, counted(std::ssize(ids), "id"),
                 counted(targets, "target"), with_targets_marked(ids, labels, detokenizer));
    };
    for (const Row& row : rows_at(recipe, position)) row.for_each_part(print_row);
  }
}

}  // namespace

int preview_command(Config config, const Arguments& arguments, Job& job) {
  if (job.rank() == 0) print_preview(std::move(config), arguments);
  job.finish();
  return 0;
}

}  // namespace trainer
