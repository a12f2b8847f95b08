// A rank that does what its arguments say, for the tests to launch.
//
// Usage: probe [--nproc N] [--gpu] [--hold] [RANK:]ACTION[=NUMBER]...
// With --hold, stop signals are held as trainer holds them, and otherwise they interrupt system calls.
// An action with a rank is for that rank alone. Each thing worth knowing is one line of JSON on standard output.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <functional>
#include <map>
#include <regex>
#include <thread>

#include "base/error.h"
#include "base/process/signals.h"
#include "comm/job.h"
#include "comm/nccl_settings.h"
#include "kernels/devices.h"

namespace trainer {
namespace {

std::atomic<int> received_signal = 0;

// Without SA_RESTART, so that system calls are interrupted.
void handle_stop_signals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { received_signal = signal; };
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    sigaction(signal, &action, nullptr);
    sigaddset(&signals, signal);
  }
  sigprocmask(SIG_UNBLOCK, &signals, nullptr);
}

void report(const Job& job, const std::string& event, const std::string& fields = "") {
  fmt::print("{{\"event\": \"{}\", \"rank\": {}, \"pid\": {}{}}}\n", event, job.rank(), getpid(), fields);
  std::fflush(stdout);
}

void expect(bool condition, const char* what, int64_t index) {
  if (!condition) throw Error("{} is wrong at {}", what, index);
}

void require_gpus(int64_t count) {
  const GpuCensus census = find_gpus();
  if (census.count < count) throw InputError("{} GPUs are needed, and there are {}", count, census.count);
}

// Writes where the real library does, which the simulator does not.
void act_as_nccl(const Job& job) {
  Environment settings = current_environment();
  if (settings.contains("NCCL_DEBUG")) {
    const NcclBannerDiverted diverted;
    std::puts("NCCL version");
    std::ofstream(settings.contains("NCCL_DEBUG_FILE") ? settings["NCCL_DEBUG_FILE"] : "/dev/stdout") << "NCCL INFO\n";
  }
  report(job, "nccl", fmt::format(R"(, "nvls": "{}")", settings["NCCL_NVLS_ENABLE"]));
}

class Probe {
 public:
  Probe(Job& job, bool on_gpu) : job_(job), on_gpu_(on_gpu) {}

  void act(const std::string& action, int64_t number) {
    const std::map<std::string, std::function<void()>> actions{
        {"gather", [&] { gather(number); }},
        {"collectives", [&] { collectives(number); }},
        {"gpus", [&] { require_gpus(number); }},
        {"connect", [&] { connect(); }},
        {"queue", [&] { std::ignore = communicator_->all_reduce(busywork_.tensor()); }},
        {"tickets", [&] { tickets(); }},
        {"train", [&] { train(); }},
        {"report", [&] { report(job_, "report"); }},
        {"nccl", [&] { act_as_nccl(job_); }},
        {"sleep", [&] { std::this_thread::sleep_for(std::chrono::milliseconds(number)); }},
        {"fail", [&] { job_.fail(static_cast<int>(number), "asked to fail"); }},
        {"throw", [] { throw InputError("asked to throw"); }},
        {"crash", [] { raise(SIGKILL); }},
        {"stick", [&] { job_.on_failure([] { std::this_thread::sleep_for(std::chrono::hours(1)); }); }},
    };
    actions.at(action)();
  }

 private:
  void connect() {
    if (communicator_) return;
    backend_ = on_gpu_ ? open_gpu(job_.local_rank()) : open_cpu(1);
    busywork_ = backend_->allocate(DType::kF32, 4096, 1);
    backend_->zero(busywork_.tensor());
    communicator_ = job_.communicator(*backend_, {job_.size()});
  }

  // Rank r gives r times as many bytes as rank 1, so rank 0 gives none.
  void gather(int64_t bytes) {
    const auto bytes_of = [&](int rank) {
      std::string content(bytes * rank, '\0');
      for (size_t i = 0; i < content.size(); ++i) content[i] = static_cast<char>(i % 251 * rank);
      return content;
    };
    const std::vector<std::string> all = job_.all_gather(bytes_of(job_.rank()));
    expect(std::ssize(all) == job_.size(), "the count of a gather", 0);
    for (int rank = 0; rank < job_.size(); ++rank) expect(all[rank] == bytes_of(rank), "a gather", rank);
  }

  // The host waits only at the very end, so a collective that is not ordered against the copies gives wrong values.
  template <class T, class Value>
  std::vector<T> through(Ticket (Communicator::*collective)(const Tensor&), int64_t count, Value value) {
    const Buffer host = backend_->allocate_host(dtype_of<T>(), count, 1);
    const Buffer device = backend_->allocate(dtype_of<T>(), count, 1);
    T* values = host.tensor().data<T>();
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(value(i));
    backend_->copy(device.tensor(), host.tensor());
    std::invoke(collective, *communicator_, device.tensor()).wait();
    backend_->copy(host.tensor(), device.tensor());
    backend_->synchronize();
    return {values, values + count};
  }

  template <class T>
  void check_sums(int64_t part, int64_t scale) {
    const int64_t ranks = job_.size();
    const auto term = [&](int64_t i) { return (i % 1009 - 500) * (job_.rank() + 1) * scale; };
    const int64_t factors = ranks * (ranks + 1) / 2;
    const auto sum = [&](int64_t i) { return static_cast<T>((i % 1009 - 500) * factors * scale); };
    const std::vector<T> all = through<T>(&Communicator::all_reduce, part, term);
    for (int64_t i = 0; i < part; ++i) expect(all[i] == sum(i), "an all-reduce", i);
    const std::vector<T> own = through<T>(&Communicator::reduce_scatter, part * ranks, term);
    for (int64_t i = part * job_.rank(); i < part * (job_.rank() + 1); ++i) expect(own[i] == sum(i), "a scatter", i);
  }

  void collectives(int64_t part) {
    connect();
    check_sums<float>(part, 1);
    check_sums<int64_t>(part, (int64_t{1} << 45) + 1);

    const auto label = [](int64_t i) { return static_cast<uint16_t>(i % 65521 + 1); };
    const auto gathered = through<uint16_t>(&Communicator::all_gather, part * job_.size(),
                                            [&](int64_t i) { return i / part == job_.rank() ? label(i) : 0; });
    for (int64_t i = 0; i < std::ssize(gathered); ++i) expect(gathered[i] == label(i), "an all-gather", i);

    const auto rounded = through<float>(&Communicator::all_reduce, part,
                                        [&](int64_t i) { return 1.0 / static_cast<double>(3 + i + job_.rank()); });
    const auto bits = job_.all_gather({reinterpret_cast<const char*>(rounded.data()), rounded.size() * sizeof(float)});
    expect(bits[job_.rank()] == bits[0], "the rounding of an all-reduce", 0);
  }

  // The other ranks start the second collective only once rank 0 is past the first, so a ticket that waited for both
  // would hang.
  void tickets() {
    connect();
    const Tensor half = busywork_.tensor().head(2048), other_half = busywork_.tensor().slice(2048, 2048);
    const Ticket first = communicator_->all_reduce(half);
    Ticket second = job_.rank() == 0 ? communicator_->all_reduce(other_half) : Ticket{};
    first.wait();
    backend_->synchronize();
    job_.barrier();
    if (job_.rank() != 0) second = communicator_->all_reduce(other_half);
    second.wait();
    backend_->synchronize();
  }

  // Runs collectives until some rank has had a signal.
  void train() {
    connect();
    for (int step = 0; stop_signal_ == 0; ++step) {
      communicator_->all_reduce(busywork_.tensor()).wait();
      backend_->synchronize();
      for (const std::string& signal : job_.all_gather(std::to_string(received_signal))) {
        stop_signal_ = std::max(stop_signal_, std::stoi(signal));
      }
      if (step == 0) report(job_, "training");
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    report(job_, "stopped", fmt::format(", \"signal\": {}", stop_signal_));
  }

  Job& job_;
  bool on_gpu_;
  int stop_signal_ = 0;
  std::unique_ptr<Backend> backend_;
  Buffer busywork_;
  std::unique_ptr<Communicator> communicator_;
};

void run_actions(Job& job, const std::vector<std::string>& arguments) {
  Probe probe(job, std::ranges::count(arguments, "--gpu") > 0);
  const std::regex form("(?:(\\d+):)?([a-z]+)(?:=(\\d+))?");
  for (const std::string& argument : arguments) {
    std::smatch parts;
    if (!std::regex_match(argument, parts, form) || (parts[1].matched && std::stoi(parts[1]) != job.rank())) continue;
    probe.act(parts[2], parts[3].matched ? std::stoll(parts[3]) : 0);
  }
}

int run(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::optional<Placement> placement = find_placement();
  if (!placement && arguments.size() > 1 && arguments[0] == "--nproc")
    return spawn_ranks(std::stoi(arguments[1]), argv);
  std::ranges::count(arguments, "--hold") > 0 ? catch_stop_signals() : handle_stop_signals();

  Job job(placement.value_or(Placement{}));
  job.on_failure([&] { report(job, "failed"); });
  report(job, "met",
         fmt::format(R"(, "size": {}, "local_rank": {}, "local_size": {}, "threads": {}, "launcher": "{}")", job.size(),
                     job.local_rank(), job.local_size(), job.threads(), job.launcher()));
  try {
    run_actions(job, arguments);
    job.finish();
  } catch (const std::exception& error) {
    job.fail(exit_status(error), error.what());
  }
  report(job, "finished", fmt::format(", \"cpu_s\": {}", static_cast<double>(std::clock()) / CLOCKS_PER_SEC));
  return 0;
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) {
  try {
    return trainer::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return trainer::exit_status(error);
  }
}
