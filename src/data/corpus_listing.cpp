// Lists the files of a corpus, and keeps those to evaluate on out of training.
#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <span>

#include "base/error.h"
#include "base/text.h"
#include "base/url.h"
#include "data/corpus.h"
#include "data/splits.h"

namespace trainer {
namespace {

using Places = std::set<std::string>;

// The same for any spelling of a path, and any link to it.
std::string place_of(const std::string& location) {
  struct stat status {};
  if (::stat(location.c_str(), &status) == 0) return fmt::format("{}:{}", status.st_dev, status.st_ino);
  const fs::path url = without_secrets(location);
  return (url.filename() == "index.json" ? url : url / "").parent_path();
}

// A README that two folders share is no overlap.
Places places_of(std::span<const Listing> listings) {
  Places places;
  for (const Listing& listing : listings) {
    for (const std::string& set : listing.mds_sets) places.insert(place_of(set));
    for (const fs::path& file : listing.files) {
      if (!is_description(file)) places.insert(place_of(file));
    }
  }
  return places;
}

// Returns what it took out.
std::vector<std::string> leave_out(const Places& places, Listing& listing) {
  std::vector<std::string> taken;
  const auto takes = [&](const std::string& location) {
    if (!places.contains(place_of(location))) return false;
    taken.push_back(without_secrets(location));
    return true;
  };
  Listing left{listing.mds_sets};
  std::erase_if(left.mds_sets, takes);
  for (size_t i = 0; i < listing.files.size(); ++i) {
    if (takes(listing.files[i])) continue;
    left.files.push_back(listing.files[i]);
    if (!listing.labels.empty()) left.labels.push_back(listing.labels[i]);
  }
  listing = std::move(left);
  return taken;
}

// Whoever repeats each training entry as an evaluation entry wants the loss on just that data. Entries that only cover
// one between them, as train.jsonl and val.jsonl do their folder, say no such thing.
Places places_to_leave_out(const std::vector<Listing>& train, const std::vector<Listing>& eval) {
  std::set<Places> trained, evaluated;
  for (const Listing& entry : train) trained.insert(places_of({&entry, 1}));
  for (const Listing& entry : eval) evaluated.insert(places_of({&entry, 1}));
  const bool repeats_all = std::ranges::includes(evaluated, trained);
  Places places;
  for (const Places& entry : evaluated) {
    if (!repeats_all || !trained.contains(entry)) places.insert(entry.begin(), entry.end());
  }
  return places;
}

}  // namespace

CorpusListing::CorpusListing(const DataOptions& options, bool for_training, const List& list,
                             std::vector<std::string>& notes) {
  if (for_training || options.held_out > 0) {
    if (options.train.empty()) throw InputError("data.train is missing. Name a file, a folder or a pattern.");
    for (const auto& entry : options.train) train.push_back(at_place("data.train", [&] { return list(entry); }));
  }
  for (const auto& entry : options.eval) eval.push_back(at_place("data.eval", [&] { return list(entry); }));
  Places evaluated = eval.empty() ? Places() : places_to_leave_out(train, eval);
  for (const auto& entry : options.questions) evaluated.merge(places_of(std::vector{list(entry)}));
  for (size_t i = 0; i < train.size(); ++i) {
    const std::vector<std::string> taken =
        evaluated.empty() ? std::vector<std::string>() : leave_out(evaluated, train[i]);
    const std::string name = without_secrets(options.train[i].path);
    at_place("data.train", [&] { check_splits(name, train[i], notes); });
    if (taken.empty()) continue;
    if (places_of({&train[i], 1}).empty()) {
      throw InputError(
          "data.train: all of {} is in data.eval too. Name only the files to train on; to evaluate on those as well, "
          "repeat each entry of data.train in data.eval",
          name);
    }
    notes.push_back(
        fmt::format("{}: left out {} of data.eval, such as {}", name, counted(std::ssize(taken), "file"), taken[0]));
  }
}

}  // namespace trainer
