#include "base/pointer_file.h"

#include <climits>

#include "base/error.h"
#include "base/text.h"

namespace trainer {

void point_at(const fs::path& pointer, const fs::path& target) {
  const fs::path folder = pointer.parent_path(), fresh = folder / fmt::format(".{}", pointer.filename().string());
  // Copying a run without keeping links turns this one into a folder, which no link can replace.
  if (fs::is_directory(fs::symlink_status(pointer))) {
    fs::path aside = fmt::format("{}-before-{}", pointer.string(), target.string());
    while (fs::exists(aside)) aside += "-again";
    fs::rename(pointer, aside);
  }
  fs::remove(fresh);
  std::error_code no_links;
  fs::create_directory_symlink(target, fresh, no_links);
  if (no_links) write_file(fresh, target.string() + "\n");
  fs::rename(fresh, pointer);
  File::open(folder).sync();
}

fs::path follow_pointer(const fs::path& path) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent) || fs::file_size(path, absent) > NAME_MAX) return path;
  const std::string name(trimmed(read_file(path)));
  return !name.empty() && fs::is_directory(path.parent_path() / name, absent) ? path.parent_path() / name : path;
}

}  // namespace trainer
