// What `trainer doctor` has found out, a line at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace trainer {

class Job;

struct Finding {
  enum class Verdict : uint8_t { kFine, kWarning, kFailure };

  static Finding warning(std::string subject, std::string text, std::string advice) {
    return {std::move(subject), std::move(text), Verdict::kWarning, std::move(advice)};
  }
  static Finding failure(std::string subject, std::string text, std::string advice) {
    return {std::move(subject), std::move(text), Verdict::kFailure, std::move(advice)};
  }

  std::string subject;
  std::string text;
  Verdict verdict = Verdict::kFine;
  std::string advice = {};  // what to do next, unless all is fine
};

using Findings = std::vector<Finding>;

// Prints the findings of all ranks, a topic at a time, as soon as they are known.
class Diagnosis {
 public:
  Diagnosis(Job& job, bool json) : job_(job), json_(json) {}

  // Collective. A subject on which the ranks agree is shown once, and otherwise for each group of ranks that do.
  // Ends the job on a signal, or if `check` hangs: then the ranks are alive, so nothing else would.
  void examine(const std::string& topic, const std::function<Findings()>& check,
               const std::string& if_it_hangs = "see whether nvidia-smi answers, and what dmesg says");
  // Both are the same on every rank.
  int failures() const { return failures_; }
  int conclude() const;  // prints the last line, and returns the exit status

 private:
  void add(const std::string& topic, const Findings& mine);
  void print(const std::string& topic, const Finding& finding, const std::vector<int>& ranks) const;

  Job& job_;
  bool json_;
  int warnings_ = 0;
  int failures_ = 0;
};

// "0-3,8", of numbers that rise.
std::string as_ranges(const std::vector<int>& numbers);

}  // namespace trainer
