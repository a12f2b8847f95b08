#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trainer {

// One line of metrics.jsonl. Lists, and objects other than `spans`, are left out.
struct LoggedRecord {
  struct Number {
    std::string key;
    std::optional<double> value;  // none for null
  };
  struct Text {
    std::string key;
    std::string value;
  };
  struct SpanSeconds {
    std::string name;
    double mean = 0;
    double max = 0;
  };

  std::vector<Number> numbers;
  std::vector<Text> texts;
  std::vector<SpanSeconds> spans;

  // Replaces the contents but keeps their memory. Throws InputError unless the line is one JSON object.
  void parse(std::string_view line);

  std::optional<double> number(std::string_view key) const;
  // Empty if it is absent.
  std::string_view text(std::string_view key) const;
};

}  // namespace trainer
