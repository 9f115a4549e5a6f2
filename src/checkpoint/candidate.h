#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/safetensors.h"

namespace weightwire {

/// Changes whenever its file is written or replaced. All zeros for a file that is not there.
struct FileStamp {
  explicit FileStamp(std::filesystem::path path);

  std::filesystem::path file;
  std::uint64_t inode = 0;
  std::int64_t bytes = 0;
  std::int64_t modified_ns = 0;

  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

/// A checkpoint that has all of its bytes, and that no process here is writing.
struct Candidate {
  /// Throws CheckpointError.
  explicit Candidate(std::filesystem::path where);

  /// A folder that is overwritten shard by shard looks whole all the while. Throws CheckpointError
  /// unless it is one file, or its index was written last.
  void require_sealed();
  [[nodiscard]] bool is_unchanged() const;
  /// Of a sample of each tensor, so that copies of one checkpoint agree.
  [[nodiscard]] std::uint64_t digest() const;

  /// Whether the folder has an older model.safetensors beside the shards that are taken.
  [[nodiscard]] bool passes_over_whole_file() const;

  /// As it was given, and the file or folder in it that has the weights.
  std::filesystem::path path;
  std::filesystem::path weights;
  /// The folder's whole file and its index. If either is written, that is a new checkpoint.
  std::vector<FileStamp> entry_points;
  std::vector<StoredTensor> tensors;
  std::vector<FileStamp> stamps;
  /// When the last of its files was changed or moved, since 1970.
  std::int64_t changed_ms = 0;
};

}  // namespace weightwire
