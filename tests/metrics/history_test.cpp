#include "metrics/history.h"

#include "tests/support/catch.h"
#include "tests/support/folder.h"

namespace trainer {

TEST_CASE("resuming drops the records of steps that will be done again") {
  const std::string kept = R"({"event":"step","step":1}
{"event":"step","step":2}
{"event":"eval","step":2}
)";
  const std::string late_checkpoint = "{\"event\":\"checkpoint\",\"step\":2}\n";
  const test::Folder folder;
  const fs::path path =
      folder.write("metrics.jsonl", kept + "{\"event\":\"step\",\"step\":3}\n" + late_checkpoint + "{\"event\":\"st");
  History history(path, 2);
  history.append("new\n");
  CHECK(read_file(path) == kept + late_checkpoint + "new\n");
  CHECK(history.has_evaluation());
  CHECK_FALSE(History(path, 0).has_evaluation());
  CHECK(read_file(path).empty());
}

}  // namespace trainer
