// Samples of two rows: a prompt with its chosen answer, and then with its rejected one.
#pragma once

#include "data/dataset.h"

namespace trainer {

// Makes each two rows of a file one. Each is truncated on its own. A note counts the pairs whose answers are equal.
std::shared_ptr<const Source> as_pairs(std::shared_ptr<const TokenSource> rows, const std::string& name,
                                       std::vector<std::string>& notes);

// Leaves out the pairs in which truncating leaves an answer no target, and counts them in a note.
Dataset without_empty_answers(const Dataset& pairs, const std::string& name, std::vector<std::string>& notes);

// The same samples, with each of their two rows as a sample of its own. An empty one gives two that are empty.
Batch as_rows(const Batch& pairs);

}  // namespace trainer
