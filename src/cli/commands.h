#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/process/wait.h"
#include "cli/time_limit.h"
#include "comm/job.h"
#include "tokenize/chat/options.h"

namespace trainer {

struct Config;

extern const char* const kVersion;

struct Arguments {
  std::string config;
  std::vector<std::string> overrides;
  std::optional<int> nproc;
  bool json = false;

  std::optional<double> gpu_gibibytes;

  int64_t samples = 3;

  std::vector<std::string> eval_data;
  std::string eval_device;  // empty for the config's

  std::optional<int64_t> stop_after;
  std::optional<double> time_limit;  // in seconds
  bool follows_end_of_job = false;   // that limit was not given
  int time_limit_status = 0;
  bool overwrite = false;
  std::vector<std::string> words;  // of the whole command line
  std::vector<std::string> allowed_changes;
};

struct PrepareArguments {
  std::vector<std::string> inputs;
  std::string tokenizer;
  int64_t seq_len = 0;
  std::string out;
  std::optional<std::string> end_token;
  ChatOptions chat;
  std::string train_on = "assistant";
  std::string encoding = "utf-8";
  std::string long_rows = "auto";
  std::string documents = "stream";
  std::string fields = "{}";
};

struct SampleArguments {
  std::string model;
  std::optional<std::string> prompt;
  std::optional<std::string> prompts;  // a file
  std::optional<std::string> system;
  // Where these four are absent, the model decides.
  std::optional<int64_t> max_new_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  int64_t batch_size = 64;
  bool json = false;
  uint64_t seed = 0;
  bool chat = false;
  std::string device = "auto";
  std::string precision = "fp32";
  std::string quantize = "none";
};

struct PredictArguments {
  std::string model;
  std::vector<std::string> data;
  std::vector<std::string> overrides;
  std::string device = "auto";
};

struct ExportArguments {
  std::string source;
  std::string out;
  std::optional<std::string> dtype;
  bool polyak = false;
  std::optional<std::string> base;
  double file_gigabytes = 5;
};

struct ReportArguments {
  std::vector<std::string> runs;
  std::optional<std::string> out;
};

struct DoctorArguments {
  std::string device = "auto";
  std::optional<int> nproc;
  bool json = false;
};

// One process does it all.
void prepare_command(const PrepareArguments& arguments);
void sample_command(const SampleArguments& arguments);
void predict_command(const PredictArguments& arguments);
void export_command(const ExportArguments& arguments);
void report_command(const ReportArguments& arguments);
void schema_command();

// What `trainer eval` was given, as a config: a config file, a run's folder, or a model and --data.
Config load_eval_config(const Arguments& arguments);

// Each is one rank's part, and returns the exit status.
int train_command(Config config, const Arguments& arguments, Job& job);
int eval_command(Config config, const Arguments& arguments, Job& job);
int plan_command(Config config, const Arguments& arguments, Job& job);
int preview_command(Config config, const Arguments& arguments, Job& job);
int doctor_command(const DoctorArguments& arguments, Job& job);

// Ends the whole job if `work` throws. It does so before unwinding the caller, whose destructors might wait for ranks
// that will never come.
template <class Work>
int or_fail(Job& job, const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    job.fail(kExitFailure, "out of memory");
  } catch (const Stopped& stopped) {
    const int status = status_of_stop();
    remove_stop_file();
    job.fail(status, stopped.what());
  } catch (const std::exception& error) {
    job.fail(exit_status(error), error.what());
  }
}

}  // namespace trainer
