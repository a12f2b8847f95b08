// Runs each test in a process of its own, because a diagnosis ends the process.
#pragma once

#include <cuda_runtime.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#define EXPECT(condition) gpusim::expect(condition, #condition, __LINE__)
#define OK(call) EXPECT((call) == 0)

// The body of a test must return. The body of a fault runs twice: without `bug` it must return, and with it the
// process must fail and print the diagnosis.
#define TEST(name) FAULT(name, nullptr)
#define FAULT(name, diagnosis)                                                     \
  static void name(bool bug);                                                      \
  static const bool name##_is_listed = gpusim::add_test({#name, name, diagnosis}); \
  static void name([[maybe_unused]] bool bug)

namespace gpusim {

struct Test {
  const char* name;
  void (*body)(bool bug);
  const char* diagnosis;
};

inline std::vector<Test> tests;

inline bool add_test(const Test& test) {
  tests.push_back(test);
  return true;
}

inline void expect(bool holds, const char* text, int line) {
  if (holds) return;
  std::fprintf(stderr, "line %d: expected %s\n", line, text);
  std::exit(1);
}

inline pid_t start_process(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  EXPECT(child >= 0);
  if (child > 0) return child;
  alarm(60);
  body();
  std::exit(0);
}

inline bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

inline std::string contents_of(std::FILE* file) {
  std::string text;
  std::rewind(file);
  for (int c = 0; (c = std::fgetc(file)) != EOF;) text += static_cast<char>(c);
  std::fclose(file);
  return text;
}

inline bool passes(const Test& test, bool bug) {
  std::FILE* log = std::tmpfile();
  const bool succeeded = succeeds(start_process([&] {
    dup2(fileno(log), STDERR_FILENO);
    test.body(bug);
  }));
  const std::string output = contents_of(log);
  const bool passed = bug ? !succeeded && output.find(test.diagnosis) != std::string::npos : succeeded;
  std::printf("%s %s%s\n%s", passed ? "ok  " : "FAIL", test.name, bug ? " with the bug" : "",
              passed ? "" : output.c_str());
  return passed;
}

inline int run_tests() {
  int failures = 0;
  for (const Test& test : tests) failures += !passes(test, false) + (test.diagnosis && !passes(test, true));
  return failures != 0;
}

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(size_t size) : size_(size) { OK(cudaMalloc(&data_, size * sizeof(T))); }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    OK(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
    OK(cudaDeviceSynchronize());
  }
  DeviceArray(size_t size, T value) : DeviceArray(std::vector<T>(size, value)) {}
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { OK(cudaFree(data_)); }

  T* data() const { return data_; }
  std::vector<T> read() const {
    OK(cudaGetLastError());
    OK(cudaDeviceSynchronize());
    std::vector<T> values(size_);
    OK(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }
  bool holds(const std::vector<T>& expected) const { return read() == expected; }
  bool holds_only(T value) const { return read() == std::vector<T>(size_, value); }

 private:
  T* data_ = nullptr;
  size_t size_;
};

// It lasts until the test's process ends.
inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

}  // namespace gpusim
