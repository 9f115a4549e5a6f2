// Reads Hugging Face safetensors checkpoints.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "layout/layout.h"

namespace weightwire {

struct StoredTensor {
  LogicalTensor tensor;
  std::filesystem::path file;
  /// From the start of the file. Elements are contiguous.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// The tensors of a file, or of a folder with one file, several, or an index. Sorted by name.
/// Reads headers only. Throws CheckpointError.
std::vector<StoredTensor> list_checkpoint(const std::filesystem::path& path);

/// The tensors in the JSON header of `file`, which has `file_bytes`. Throws CheckpointError.
std::vector<StoredTensor> parse_safetensors_header(std::string_view header,
                                                   const std::filesystem::path& file,
                                                   std::uint64_t file_bytes);

/// Reads `into.size()` of a tensor's bytes, from its byte `first` on. Throws CheckpointError.
void read_tensor(const StoredTensor& stored, std::uint64_t first, std::span<std::byte> into);

}  // namespace weightwire
