#pragma once

#include "data/source.h"

namespace trainer {

class MdsReader;

// An MDS data set whose samples are token ids. They are read from its shards as they are needed.
std::unique_ptr<TokenSource> open_mds_rows(std::shared_ptr<const MdsReader> mds, const ReadContext& context);

}  // namespace trainer
