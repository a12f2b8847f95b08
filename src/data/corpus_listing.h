// The files of `data.train` and `data.eval`, with none of the second among the first.
#pragma once

#include <functional>

#include "data/listing.h"
#include "data/options.h"

namespace trainer {

struct CorpusListing {
  using List = std::function<Listing(const DataOptions::Entry&)>;

  // Without `for_training`, `data.train` is listed only if part of it is held out.
  CorpusListing(const DataOptions& options, bool for_training, const List& list, std::vector<std::string>& notes);

  std::vector<Listing> train;  // by entry
  std::vector<Listing> eval;
};

}  // namespace trainer
