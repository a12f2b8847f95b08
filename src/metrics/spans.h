// Named, nested stretches of the host's time, for a trace.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace trainer {

class Spans {
 public:
  // Ends its span when it goes out of scope.
  class [[nodiscard]] Scope {
   public:
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    friend class Spans;
    Scope(Spans* spans, size_t index) : spans_(spans), index_(index) {}

    Spans* spans_;  // null if the span is not kept
    size_t index_;
  };

  // Keeps the first `limit` spans, and none if that is 0.
  explicit Spans(size_t limit);

  // The name must be a literal.
  Scope open(const char* name);
  template <class Work>
  auto time(const char* name, const Work& work) {
    const Scope scope = open(name);
    return work();
  }

  // This rank's share of a trace, and the file that all ranks' shares make, in the Chrome trace format.
  std::string trace_events(int rank) const;
  static std::string trace_file(std::vector<std::string> events_by_rank);

 private:
  struct Span {
    const char* name;
    int64_t begin_ns;
    int64_t end_ns;
  };

  int64_t now_ns() const;

  size_t limit_;
  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  std::vector<Span> spans_;
};

}  // namespace trainer
