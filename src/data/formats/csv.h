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
  // How much of the text comes after the row.
  size_t bytes_left() const { return rest_.size(); }
  // Up to the last that is not empty, and without quotes or spaces around them.
  const std::vector<std::string>& cells() const { return cells_; }
  std::string_view cell(size_t index) const { return index < cells_.size() ? cells_[index] : std::string_view(); }

 private:
  void take_row();
  // libcsv calls it. `bytes` is null for a cell that has nothing in it, not even quotes.
  static void add_cell(void* bytes, size_t size, void* self);

  std::string_view rest_;
  char separator_ = ',';
  int64_t line_ = 1;
  int64_t row_line_ = 0;
  bool has_row_ended_ = false;
  std::vector<std::string> cells_;
};

}  // namespace trainer
