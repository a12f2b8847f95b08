#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace trainer {

// Goes through the rows of a table, past those that have nothing in them. A copy goes on from the same place, and both
// refer to the text. Errors name the line, and no file.
class CsvReader {
 public:
  // The separator is what a first line `sep=;` says, else whichever of tab, `;`, `,` and `|` most lines have, else
  // spaces.
  explicit CsvReader(std::string_view text);

  // False at the end.
  bool next();
  char separator() const { return separator_; }
  // Where the row begins, from 1.
  int64_t line() const { return row_line_; }
  // Up to the last that is not empty; without quotes or spaces around them, but with the quotes inside still doubled.
  const std::vector<std::string_view>& cells() const { return cells_; }
  std::string_view cell(size_t index) const { return index < cells_.size() ? cells_[index] : ""; }
  // A cell as it was typed.
  std::string text_of(size_t index) const;

 private:
  bool at_cell_end() const;
  void skip_padding();
  std::string_view take_cell();
  std::string_view take_quoted();
  void take_line_end();

  std::string_view rest_;
  char separator_ = ',';
  int64_t line_ = 1;
  int64_t row_line_ = 0;
  std::vector<std::string_view> cells_;
};

}  // namespace trainer
