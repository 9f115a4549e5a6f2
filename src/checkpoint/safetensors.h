// The safetensors format, and the folders that Hugging Face keeps it in.
#pragma once

#include <cstdint>
#include <filesystem>

#include <string>
#include <string_view>
#include <vector>

#include "layout/layout.h"
#include "weightwire/version.h"

namespace weightwire {

constexpr const char* kWholeFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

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

/// All that comes before the data in a file of `tensors`, whose places it sets. Throws
/// CheckpointError.
std::string lay_out_safetensors(std::vector<StoredTensor>& tensors, const Version& version);

}  // namespace weightwire
