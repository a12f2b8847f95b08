#include "metrics/history.h"

#include <nlohmann/json.hpp>

#include "base/json_tree.h"

namespace trainer {

History::History(const fs::path& path, int64_t resumed_step) : file_(File::append_to(path)) {
  // Only the end is read, back to the last step that stands, so a long run resumes as quickly as a short one.
  std::string kept_tail;
  size_t end = 0;
  {
    const MappedFile old(path);
    const std::string_view text = old.bytes();
    for (end = text.rfind('\n') + 1; end > 0;) {
      const size_t begin = text.substr(0, end - 1).rfind('\n') + 1;
      const std::string_view line = text.substr(begin, end - begin);
      const Json record = json_or_null(line);
      if (record.contains("step") && record["step"] <= resumed_step) {
        const Json event = record.value("event", Json());
        if (event == "step") break;
        has_evaluation_ |= (event == "eval" || event == "sample") && record["step"] == resumed_step;
        kept_tail.insert(0, line);
      }
      end = begin;
    }
  }
  file_.truncate(static_cast<int64_t>(end));
  file_.write(kept_tail);
}

}  // namespace trainer
