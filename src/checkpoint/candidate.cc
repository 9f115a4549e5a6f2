#include "checkpoint/candidate.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/failure.h"
#include "checkpoint/file.h"
#include "checkpoint/run_folders.h"

namespace weightwire {
namespace {

namespace fs = std::filesystem;

std::int64_t nanoseconds(const timespec& time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

struct stat status_of(const fs::path& file) {
  struct stat status{};
  stat(file.c_str(), &status);
  return status;
}

}  // namespace

FileStamp::FileStamp(fs::path path) : file(std::move(path)) {
  const struct stat status = status_of(file);
  inode = status.st_ino;
  bytes = status.st_size;
  modified_ns = nanoseconds(status.st_mtim);
}

Candidate::Candidate(fs::path where) : path(std::move(where)), weights(policy_folder(path)) {
  for (const char* name : {kWholeFile, kIndexFile}) entry_points.emplace_back(weights / name);
  std::set<fs::path> files;
  for (const StoredTensor& stored : list_checkpoint(weights)) files.insert(stored.file);
  if (files.empty()) fail<CheckpointError>("{} holds no tensors", path.string());
  for (const fs::path& file : files) {
    stamps.emplace_back(file);
    changed_ms = std::max(changed_ms, nanoseconds(status_of(file).st_ctim) / 1'000'000);
    if (File(file, O_RDONLY).has_writer()) {
      fail<CheckpointError>("{} is still being written", file.string());
    }
  }
  // Again, so that the stamps vouch for the headers too.
  tensors = list_checkpoint(weights);
}

void Candidate::require_sealed() {
  if (stamps.size() == 1) return;
  const FileStamp index(path.extension() == ".json" ? path : weights / kIndexFile);
  if (index.modified_ns < std::ranges::max(stamps, {}, &FileStamp::modified_ns).modified_ns) {
    fail<CheckpointError>(
        {.cause = fmt::format("{} may be a mix of two checkpoints", path.string()),
         .remedy = fmt::format("write or touch {} after all shards, or use numbered folders",
                               index.file.filename().string())});
  }
  stamps.push_back(index);
}

bool Candidate::is_unchanged() const {
  const auto holds = [](const FileStamp& stamp) { return stamp == FileStamp(stamp.file); };
  const auto is_not_new = [&](const FileStamp& stamp) {
    return holds(stamp) || FileStamp(stamp.file).inode == 0;
  };
  return std::ranges::all_of(stamps, holds) && std::ranges::all_of(entry_points, is_not_new);
}

bool Candidate::passes_over_whole_file() const {
  return entry_points.front().inode != 0 && stamps.front().file != entry_points.front().file;
}

std::uint64_t Candidate::digest() const {
  std::uint64_t sum = 0;
  for (const StoredTensor& stored : tensors) {
    std::array<std::uint64_t, 512> sample{};
    const std::size_t bytes = std::min<std::size_t>(stored.bytes, sizeof sample);
    File(stored.file, O_RDONLY)
        .read(stored.offset + (stored.bytes - bytes) / 2,
              std::as_writable_bytes(std::span(sample)).first(bytes));
    for (const std::uint64_t word : sample) sum = mix(sum ^ word);
  }
  return sum;
}

}  // namespace weightwire
