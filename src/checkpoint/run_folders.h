// How training frameworks lay out the checkpoints of one run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace weightwire {

/// The step in a folder's name, such as checkpoint-200, global_step_7 or 15.
std::optional<std::int64_t> step_in_name(const std::filesystem::path& folder);

/// The same, also for a policy's folder inside that one, such as global_step_7/actor/huggingface.
std::optional<std::int64_t> step_in_path(std::filesystem::path folder);

/// The folders with a step in their names, from the highest step down. They are those in `root`,
/// or else in a folder of it such as `weights`.
std::vector<std::filesystem::path> numbered_folders(const std::filesystem::path& root);

/// Where the policy's weights are: `path`, or a folder inside it such as actor/huggingface. It
/// never gives a critic's or a reference model's.
std::filesystem::path policy_folder(const std::filesystem::path& path);

}  // namespace weightwire
