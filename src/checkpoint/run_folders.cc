#include "checkpoint/run_folders.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

namespace weightwire {
namespace {

namespace fs = std::filesystem;

// As verl, SkyRL, NeMo-RL and others name the folders on the way from a step to its policy.
constexpr std::array<std::string_view, 8> kPolicyFolders = {
    "actor", "policy", "huggingface", "hf", "hf_model", "weights", "consolidated", "model"};
constexpr int kDeepest = 4;

fs::path without_slash(const fs::path& folder) {
  return folder.has_filename() ? folder : folder.parent_path();
}

// Empty for a folder that cannot be read, which whoever opens it then reports.
std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (!entry->path().filename().string().starts_with('.')) found.push_back(entry->path());
  }
  return found;
}

std::optional<fs::path> find_weights(const fs::path& folder, int depth) {
  const std::vector<fs::path> entries = visible_entries(folder);
  const auto is_weights = [](const fs::path& path) { return path.extension() == ".safetensors"; };
  if (std::ranges::any_of(entries, is_weights)) return folder;
  if (entries.empty() || depth == kDeepest) return std::nullopt;
  for (const std::string_view name : kPolicyFolders) {
    if (auto found = find_weights(folder / name, depth + 1)) return found;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::int64_t> step_in_name(const fs::path& folder) {
  std::string name = without_slash(folder).filename().string();
  if (name.ends_with("_hf") || name.ends_with("-hf")) name.resize(name.size() - 3);
  const std::size_t digits = name.find_last_not_of("0123456789") + 1;
  const std::string_view prefix = std::string_view(name).substr(0, digits);
  bool known = prefix.empty() || prefix == "v";
  for (const char* word : {"step", "checkpoint", "ckpt", "iter", "epoch", "version"}) {
    known |= prefix.find(word) != std::string_view::npos;
  }
  std::int64_t step = 0;
  if (!known || name.starts_with('.') || name.starts_with("tmp") ||
      std::from_chars(&name[digits], name.data() + name.size(), step).ec != std::errc()) {
    return std::nullopt;
  }
  return step;
}

std::optional<std::int64_t> step_in_path(fs::path folder) {
  folder = without_slash(folder);
  while (std::ranges::count(kPolicyFolders, folder.filename().string()) != 0) {
    folder = folder.parent_path();
  }
  return step_in_name(folder);
}

std::vector<fs::path> numbered_folders(const fs::path& root) {
  std::vector<fs::path> found;
  for (const fs::path& parent : {root, root / "weights", root / "exports", root / "checkpoints"}) {
    for (const fs::path& path : visible_entries(parent)) {
      if (std::error_code ignored; step_in_name(path) && fs::is_directory(path, ignored)) {
        found.push_back(path);
      }
    }
    // A model's own folder is served as it is, whatever lies two levels below it.
    if (!found.empty() || find_weights(root, kDeepest)) break;
  }
  // DeepSpeed's global_step7 may lie beside global_step7_hf, which comes first.
  std::ranges::sort(found, std::greater(),
                    [](const fs::path& path) { return std::pair(step_in_name(path), path); });
  return found;
}

fs::path policy_folder(const fs::path& path) { return find_weights(path, 0).value_or(path); }

}  // namespace weightwire
