#include "data/sampling/loader.h"

#include <utility>

#include "base/process/wait.h"
#include "base/random.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;

std::vector<int64_t> shards_of(const Samples& samples) {
  return samples.is_packed() ? std::vector<int64_t>{} : samples.rows().shard_starts();
}

}  // namespace

PassOrder order_of_pass(const Mixture& mixture, size_t source, int64_t number, const std::optional<Shuffle>& shuffle) {
  const Samples& samples = mixture.sources()[source];
  if (!shuffle) return {samples.size(), shards_of(samples), std::nullopt, /*window_shards=*/1};
  const uint64_t key = random_bits(random_key(shuffle->seed, Purpose::kSampleOrder) ^ mix64(source), number);
  return {samples.size(), shards_of(samples), key, shuffle->shards};
}

Loader::~Loader() {
  const bool is_stuck = reading_.valid() && reading_.wait_for(1s) != std::future_status::ready;
  for (const Samples& source : mixture_.sources()) is_stuck ? source.rows().cancel() : source.rows().prefetch({});
}

Batch& Loader::load(const SampleRange& range, const std::optional<SampleRange>& following) {
  if (range_ahead_ != range) {
    finish_reading();
    start_reading(range);
  }
  finish_reading();
  std::swap(current_, ahead_);
  if (following) start_reading(*following);
  return current_;
}

void Loader::start_reading(const SampleRange& range) {
  range_ahead_ = range;
  reading_ = std::async(std::launch::async, [this, range] { read(range, ahead_); });
}

void Loader::finish_reading() {
  if (!reading_.valid()) return;
  for (Wait wait("data"); reading_.wait_for(100ms) != std::future_status::ready;) wait.go_on();
  range_ahead_.reset();
  reading_.get();
}

void Loader::read(const SampleRange& range, Batch& batch) {
  // Again in every step, because an evaluation of held-out rows tells the same source of other shards.
  for (size_t source = 0; source < passes_.size(); ++source) {
    const std::optional<Pass>& pass = passes_[source];
    if (pass && pass->has_shards) mixture_.sources()[source].rows().prefetch(pass->prefetched);
  }
  // A file is looked at before it is read, since reading a mapping whose file has become shorter ends the process;
  // and afterwards, since it may have changed meanwhile.
  WatchedFiles files;
  batch.clear();
  for (int64_t position = range.first; position < range.first + range.count; ++position) {
    const Mixture::Draw draw = mixture_.draw(range.epoch, position, /*interleave=*/shuffle_.has_value());
    const Samples& samples = mixture_.sources()[draw.source];
    const int64_t index = index_of(draw);
    WatchedFiles its_files;
    samples.add_files_of(index, its_files);
    for (const WatchedFile* file : its_files) {
      if (files.insert(file).second) file->require_unchanged();
    }
    samples.append(index, batch);
  }
  for (const WatchedFile* file : files) file->require_unchanged();
}

int64_t Loader::index_of(const Mixture::Draw& draw) {
  const Samples& samples = mixture_.sources()[draw.source];
  const int64_t number = draw.number / samples.size();
  const int64_t position = draw.number % samples.size();
  std::optional<Pass>& pass = passes_[draw.source];
  if (!pass || pass->number != number) pass = pass_of(draw.source, number);

  const int64_t window = pass->order.window_at(position);
  if (pass->has_shards && std::exchange(pass->window, window) != window) {
    const std::vector<int64_t> next = window + 1 < pass->order.windows()
                                          ? pass->order.shards_of(window + 1)
                                          : pass_of(draw.source, number + 1).order.shards_of(0);
    pass->prefetched = pass->order.shards_of(window);
    pass->prefetched.insert(pass->prefetched.end(), next.begin(), next.end());
    samples.rows().prefetch(pass->prefetched);
  }
  return pass->order(position);
}

Loader::Pass Loader::pass_of(size_t source, int64_t number) const {
  return {number, order_of_pass(mixture_, source, number, shuffle_), !shards_of(mixture_.sources()[source]).empty()};
}

}  // namespace trainer
