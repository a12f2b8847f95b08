#include "config/teacher.h"

#include "base/error.h"
#include "base/text.h"
#include "config/model_folder.h"
#include "data/formats/source_files.h"
#include "model/options.h"
#include "model/weight_files.h"
#include "tokenize/tokenizer_files.h"

namespace trainer {
namespace {

// Vocabularies are often padded, and by other amounts in other sizes of a model. Only two tokenizers can show that.
void require_same_tokens(const fs::path& folder, int64_t teacher_vocab, int64_t student_vocab,
                         const Tokenizer& tokenizer) {
  const auto ours = tokenizer.files().find(kDefinitionFile);
  const bool can_compare = ours != tokenizer.files().end() && fs::exists(folder / kDefinitionFile);
  if (can_compare) {
    const auto why =
        find_misreading(ours->second, read_file(folder / kDefinitionFile), VocabularyGrowth::kAddedTokensOnly);
    if (why) {
      throw InputError(
          "the student's tokenizer, {}, and that of {} differ: {}. A new student takes the teacher's with "
          "data.tokenizer",
          tokenizer.name(), folder.string(), *why);
    }
  }
  const bool lacks_tokens = teacher_vocab < std::min(student_vocab, tokenizer.vocab().value_or(0));
  if (teacher_vocab == student_vocab || (can_compare && !lacks_tokens)) return;
  throw InputError("{} has a vocabulary of {} and the student one of {}, {}", folder.string(),
                   with_commas(teacher_vocab), with_commas(student_vocab),
                   can_compare ? "so it lacks some of the student's tokens"
                               : "and without a tokenizer.json for each, nothing shows that the rest is padding");
}

}  // namespace

TeacherSpec::TeacherSpec(const TeacherOptions& options, const TransformerSpec& student, const Tokenizer& tokenizer,
                         int64_t seq_len)
    : folder(fs::canonical(find_model_folder(options.from))) {
  if (holds_only_adapter(folder))
    throw InputError("{} is an adapter; merge it into its base with trainer export", folder.string());
  if (MlpSpec::load(folder)) throw InputError("{} is an MLP, and no transformer", folder.string());
  const TransformerSpec& own = saved.transformer.emplace(load_transformer(folder));
  require_same_tokens(folder, own.vocab, student.vocab, tokenizer);
  if (own.learns_positions() && seq_len > own.context)
    throw InputError("its context of {} positions is less than data.seq_len, {}", own.context, seq_len);

  shared_vocab = std::min(own.vocab, student.vocab);
  TransformerSpec& resized = model.transformer.emplace(own);
  resized.vocab = student.vocab;
  resized.new_tokens = student.vocab - shared_vocab;
  if (options.quantizes && !resized.quantization) resized.quantization.emplace();
}

// A table with fewer rows reads the start of the saved one.
ParameterSource TeacherSpec::weights() const {
  return at_place("objective.teacher", [&] { return WeightReader(folder, kModelStem, saved.parameters()); });
}

}  // namespace trainer
