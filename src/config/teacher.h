// The model that a run distils.
#pragma once

#include "config/objective_options.h"
#include "model/model_spec.h"

namespace trainer {

struct TeacherSpec {
  // Throws InputError unless the teacher gives the student's ids the same meaning, and can read rows so long.
  TeacherSpec(const TeacherOptions& options, const TransformerSpec& student, const Tokenizer& tokenizer,
              int64_t seq_len);

  // Checks its files against the model.
  ParameterSource weights() const;

  fs::path folder;
  ModelSpec saved;  // as its files have it
  // As it is run: with the student's vocabulary, so that the two are split alike. Rows that it gains count for nothing.
  ModelSpec model;
  int64_t shared_vocab = 0;
};

}  // namespace trainer
