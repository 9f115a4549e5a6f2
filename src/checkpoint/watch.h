// Finds the newest complete checkpoint under a path.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "checkpoint/safetensors.h"

namespace weightwire {

/// Changes whenever its file is written or replaced.
struct FileStamp {
  std::filesystem::path file;
  std::uint64_t inode = 0;
  std::int64_t bytes = 0;
  std::int64_t modified_ns = 0;

  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

/// A checkpoint that has all of its bytes, and that no process here is writing.
struct Candidate {
  std::filesystem::path path;
  /// The number that its folder's name ends in, if it is one of several.
  std::optional<std::int64_t> number;
  std::vector<StoredTensor> tensors;
  std::vector<FileStamp> stamps = {};
  /// When the last of its files was changed or moved.
  std::int64_t changed_ms = 0;

  [[nodiscard]] bool is_unchanged() const;
  /// A checkpoint that is overwritten file by file looks whole all the while.
  [[nodiscard]] bool shares_a_file_with(const Candidate& earlier) const;
};

/// `root` itself if it is a checkpoint, and otherwise the last complete one of its numbered
/// folders. Throws CheckpointError, with the reason why there is none.
Candidate newest_checkpoint(const std::filesystem::path& root);

}  // namespace weightwire
