#include "data/token_cache/token_cache.h"

#include <sched.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/process/thread_pool.h"
#include "base/process/wait.h"
#include "base/progress.h"
#include "base/text.h"
#include "storage/remove_at_exit.h"

namespace trainer {
namespace {

// Raise it when the file's layout changes, or the ids that some input gives. Older files are then made again.
constexpr int64_t kVersion = 6;

// All of them, not this rank's share: the other ranks are waiting.
int usable_cores() {
  constexpr int kMostUseful = 64;  // one thread reads and writes for all
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::min(CPU_COUNT(&cores), kMostUseful) : kMostUseful;
}

// Where locks do not reach across hosts, each host writes a file of its own, and the last to finish wins.
fs::path partial_path(const fs::path& path) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("{}.partial-{}", path.string(), Hasher().add(host.data()).digest());
}

std::string stamp_of(std::span<const Input> inputs) {
  Hasher stamp;
  for (const Input& input : inputs) input.stamp(stamp.add(kVersion));
  return stamp.digest();
}

void tokenize(std::span<const Input> inputs, const Tokenizer& tokenizer, int64_t vocab, TokenFileWriter& out,
              ProgressReport& progress) {
  const int threads = usable_cores();
  ThreadPool<Tokens> workers(threads);
  std::deque<std::future<Tokens>> under_way;
  const auto write_until = [&](int most_under_way) {
    for (; std::ssize(under_way) > most_under_way; under_way.pop_front()) out.write(under_way.front().get());
  };
  int64_t done = 0;
  for (const Input& input : inputs) {
    cut_into_tasks(input, tokenizer, vocab, [&](TokenTask task, int64_t done_of_input) {
      under_way.push_back(workers.submit(std::move(task)));
      write_until(4 * threads);
      progress.reach(done + done_of_input);
    });
    done += input.size();
  }
  write_until(0);
}

}  // namespace

std::unique_ptr<TokenSource> TokenCache::open(std::span<const Input> inputs, const ReadContext& context) const {
  const Input& first = inputs.front();
  // The name follows where the inputs lie and the stamp what they hold, so an edited file replaces its old tokens.
  Hasher name;
  int64_t bytes = 0;
  name.add(context.vocab).add(first.content == Content::kIds ? "" : tokenizer.fingerprint());
  for (const Input& input : inputs) {
    name.add(fs::absolute(input.name).lexically_normal().native()).add("\n");
    name.add(input.options.fields.to_text()).add(input.is_stream ? 1 : 0);
    if (input.options.fields.are_of_pairs()) name.add("pairs");
    bytes += input.size();
  }
  const std::string stamp = stamp_of(inputs);
  // Tokens give the text away, which may be private.
  const bool has_folder = make_private_folder(folder);
  const fs::path path = folder / (name.digest() + ".tokens");
  const std::shared_ptr<const void> while_it_is_made = claim_token_file(path);
  const auto open_if_whole = [&] { return open_token_file(path, stamp, context); };
  if (auto source = open_if_whole()) return source;

  if (!has_folder || ::access(folder.c_str(), W_OK) != 0) {
    throw InputError("cannot write in {}; set data.cache to another folder", folder.string());
  }
  ProgressReport progress("tokenizing " + format_bytes(bytes), bytes);
  File lock = File::append_to(path.string() + ".lock");
  for (Wait wait("another process that tokenizes the same data"); !lock.try_lock(); wait.go_on())
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (auto source = open_if_whole()) return source;

  const fs::path partial = partial_path(path);
  const RemoveAtExit unless_renamed(partial);
  TokenFileWriter out(partial, first.is_stream, context.vocab);
  tokenize(inputs, tokenizer, context.vocab, out, progress);
  if (stamp_of(inputs) != stamp) {
    throw InputError("{}{} changed while it was read; start again once it is whole", first.name,
                     inputs.size() > 1 ? " or a file after it" : "");
  }
  out.finish(stamp);
  // Opened before it is renamed, since a job with a newer version of the input may replace it at any time after that.
  auto source = open_token_file(partial, stamp, context);
  if (!source) throw Error("{} changed while it was being written", partial.string());
  fs::rename(partial, path);
  // One that is mapped anew for each read must know its lasting name.
  if (auto renamed = open_if_whole()) return renamed;
  return source;
}

}  // namespace trainer
