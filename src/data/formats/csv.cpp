#include "data/formats/csv.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

// Of two that every line has, the earlier is the separator: the later may then be a decimal mark, or part of a name.
constexpr std::string_view kSeparators = "\t;|,";

char guess_separator(std::string_view text) {
  constexpr int kLinesToSee = 100;
  std::array<int, kSeparators.size()> lines_with{};
  std::array<int, kSeparators.size()> last_line_with{};
  bool is_quoted = false;
  int line = 1;
  for (size_t at = 0; at < text.size() && line <= kLinesToSee; ++at) {
    is_quoted ^= text[at] == '"';
    if (is_quoted) continue;
    if (text[at] == '\n' || text[at] == '\r') ++line;
    if (const size_t which = kSeparators.find(text[at]);
        which != std::string_view::npos && last_line_with[which] < line) {
      last_line_with[which] = line;
      ++lines_with[which];
    }
  }
  const auto most = std::ranges::max_element(lines_with);
  return *most == 0 ? ' ' : kSeparators[most - lines_with.begin()];
}

std::string_view without_padding(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  for (text = trimmed(text); text.starts_with(kNoBreakSpace);) text = trimmed(text.substr(2));
  while (text.ends_with(kNoBreakSpace)) text = trimmed(text.substr(0, text.size() - 2));
  return text;
}

}  // namespace

CsvReader::CsvReader(std::string_view text) : rest_(text) {
  const std::string_view first_line = text.substr(0, text.find_first_of("\r\n"));
  const std::string_view hint = first_line.substr(first_line.starts_with('"') ? 1 : 0);
  if (hint.size() > 4 && lower_case(hint.substr(0, 4)) == "sep=") {
    separator_ = hint[4];
    rest_.remove_prefix(first_line.size());
  } else {
    separator_ = guess_separator(text);
    if (rest_.starts_with("# ")) rest_.remove_prefix(2);  // numpy.savetxt marks its header so
  }
}

bool CsvReader::next() {
  for (cells_.clear(); cells_.empty() && !rest_.empty(); take_line_end()) {
    row_line_ = line_;
    for (cells_.push_back(take_cell()); rest_.starts_with(separator_); cells_.push_back(take_cell())) {
      rest_.remove_prefix(1);
    }
    while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
  }
  return !cells_.empty();
}

std::string CsvReader::text_of(size_t index) const {
  std::string text(cell(index));
  for (size_t at = 0; (at = text.find("\"\"", at)) != std::string::npos; ++at) text.erase(at, 1);
  return text;
}

bool CsvReader::at_cell_end() const {
  return rest_.empty() || rest_[0] == separator_ || rest_[0] == '\n' || rest_[0] == '\r';
}

void CsvReader::skip_padding() {
  while (!at_cell_end() && (rest_[0] == ' ' || rest_[0] == '\t')) rest_.remove_prefix(1);
}

std::string_view CsvReader::take_cell() {
  // Where spaces separate, any number of them is one separator.
  while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  skip_padding();
  if (rest_.starts_with('"')) return without_padding(take_quoted());
  const char* first = rest_.data();
  while (!at_cell_end()) rest_.remove_prefix(1);
  return without_padding({first, rest_.data()});
}

std::string_view CsvReader::take_quoted() {
  size_t end = rest_.find('"', 1);
  while (end != std::string_view::npos && rest_.substr(end).starts_with("\"\"")) end = rest_.find('"', end + 2);
  if (end == std::string_view::npos)
    throw InputError("line {}, column {}: its quote is never closed", line_, cells_.size() + 1);
  const std::string_view inside = rest_.substr(1, end - 1);
  rest_.remove_prefix(end + 1);
  skip_padding();
  if (!at_cell_end())
    throw InputError("line {}, column {}: there is text after its closing quote", line_, cells_.size() + 1);
  line_ += std::ranges::count(inside, '\n');
  return inside;
}

void CsvReader::take_line_end() {
  rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : std::min<size_t>(rest_.size(), 1));
  ++line_;
}

}  // namespace trainer
