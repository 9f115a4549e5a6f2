#include "checkpoint/watch.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "base/failure.h"
#include "checkpoint/file.h"

namespace weightwire {
namespace {

namespace fs = std::filesystem;

std::int64_t nanoseconds(const timespec& time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

struct stat status_of(const fs::path& file) {
  struct stat status{};
  stat(file.c_str(), &status);  // one that has gone has a stamp of zeros
  return status;
}

FileStamp stamp_of(const fs::path& file) {
  const struct stat status = status_of(file);
  return {file, status.st_ino, status.st_size, nanoseconds(status.st_mtim)};
}

Candidate examine(const fs::path& path, std::optional<std::int64_t> number) {
  Candidate found{path, number, list_checkpoint(path)};
  if (found.tensors.empty()) fail<CheckpointError>("{} holds no tensors", path.string());
  std::set<fs::path> files;
  for (const StoredTensor& stored : found.tensors) files.insert(stored.file);
  for (const fs::path& file : files) {
    found.stamps.push_back(stamp_of(file));
    found.changed_ms = std::max(found.changed_ms, nanoseconds(status_of(file).st_ctim) / 1'000'000);
    if (File(file, O_RDONLY).has_writer()) {
      fail<CheckpointError>("{} is still being written", file.string());
    }
  }
  // Again, so that the stamps vouch for the headers too.
  found.tensors = list_checkpoint(path);
  return found;
}

std::optional<std::int64_t> number_in(const std::string& name) {
  if (name.starts_with('.') || name.starts_with("tmp")) return std::nullopt;
  std::int64_t number = 0;
  const char* digits = name.data() + (name.find_last_not_of("0123456789") + 1);
  if (std::from_chars(digits, name.data() + name.size(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return number;
}

}  // namespace

bool Candidate::is_unchanged() const {
  return std::ranges::all_of(stamps,
                             [](const FileStamp& stamp) { return stamp == stamp_of(stamp.file); });
}

bool Candidate::shares_a_file_with(const Candidate& earlier) const {
  return std::ranges::find_first_of(stamps, earlier.stamps) != stamps.end();
}

Candidate newest_checkpoint(const fs::path& root) {
  std::multimap<std::int64_t, fs::path, std::greater<>> numbered;
  std::error_code error;
  for (fs::directory_iterator entry(root, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().extension() == ".safetensors") return examine(root, {});
    const std::optional<std::int64_t> number = number_in(entry->path().filename().string());
    if (std::error_code ignored; number && entry->is_directory(ignored)) {
      numbered.emplace(*number, entry->path());
    }
  }
  std::optional<Failure> first_problem;
  for (const auto& [number, folder] : numbered) {
    try {
      return examine(folder, number);
    } catch (const CheckpointError&) {
      if (!first_problem) first_problem = current_failure();
    }
  }
  if (first_problem) throw_failure(*first_problem);
  return examine(root, {});
}

}  // namespace weightwire
