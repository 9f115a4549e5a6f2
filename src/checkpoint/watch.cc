#include "checkpoint/watch.h"

#include <algorithm>
#include <thread>

#include "base/failure.h"
#include "base/log.h"
#include "checkpoint/run_folders.h"

namespace weightwire {
namespace {

namespace fs = std::filesystem;

void require_same_tensors(const Candidate& served, const Candidate& next) {
  const auto [was, is] = std::ranges::mismatch(served.tensors, next.tensors, {},
                                               &StoredTensor::tensor, &StoredTensor::tensor);
  if (was == served.tensors.end() && is == next.tensors.end()) return;
  const auto describe = [](auto at, const Candidate& in) {
    return at == in.tensors.end() ? "no more tensors"
                                  : fmt::format("'{}' {}", at->tensor.name, at->tensor.kind());
  };
  fail<CheckpointError>(
      {.cause = fmt::format("{} is of another model: it has {} where the one being served has {}",
                            next.path.string(), describe(is, next), describe(was, served)),
       .remedy = "publish it anew"});
}

}  // namespace

Watch::Watch(fs::path root, const CheckpointOptions& options)
    : root_(std::move(root)), options_(options), served_(first()) {
  set_served(served_);
}

// Best first: numbered folders from the highest, and before them the root's own files if those are
// newer.
std::vector<fs::path> Watch::places() const {
  std::vector<fs::path> found = numbered_folders(root_);
  std::int64_t own_written_ns = 0;
  std::error_code error;
  for (fs::directory_iterator entry(root_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const fs::path& path = entry->path();
    if (path.extension() == ".safetensors" && !path.filename().string().starts_with('.')) {
      own_written_ns = std::max(own_written_ns, FileStamp(path).modified_ns + 1);
    }
  }
  if (found.empty() || own_written_ns > FileStamp(found.front()).modified_ns) {
    found.insert(found.begin(), root_);
  } else if (own_written_ns != 0 && folder_written_ns_ == 0) {
    found.push_back(root_);
  }
  return found;
}

Candidate Watch::examine(const fs::path& place) const {
  Candidate found(place);
  if (options_.watch && place == root_) found.require_sealed();
  return found;
}

Candidate Watch::first() const {
  std::vector<std::string> problems;
  for (const fs::path& place : places()) {
    try {
      Candidate found = examine(place);
      if (options_.watch) {
        std::this_thread::sleep_for(options_.settle_time);
        if (examine(place).stamps != found.stamps) {
          fail<CheckpointError>("{} is still being written", place.string());
        }
      }
      for (const std::string& problem : problems) {
        log(LogLevel::kWarning, "skipping a checkpoint: {}", problem);
      }
      return found;
    } catch (const CheckpointError& error) {
      problems.emplace_back(error.what());
    }
  }
  throw CheckpointError(problems.front());
}

void Watch::set_served(Candidate checkpoint) {
  served_ = std::move(checkpoint);
  if (served_.path == root_) return;
  number_ = step_in_name(served_.path);
  folder_written_ns_ = FileStamp(served_.path).modified_ns;
}

std::optional<Candidate> Watch::find_later(std::vector<std::string>& problems) {
  for (const fs::path& place : places()) {
    if (place == served_.path && served_.is_unchanged()) {
      if (place == root_) break;
      continue;
    }
    if (place != root_ && step_in_name(place) <= number_) {
      if (place == served_.path || FileStamp(place).modified_ns > folder_written_ns_) {
        problems.push_back(
            fmt::format("{} is new, but step {} has been served; to go back, publish anew",
                        place.string(), *number_));
      }
      continue;
    }
    try {
      Candidate found = examine(place);
      require_same_tensors(served_, found);
      return found;
    } catch (const CheckpointError& error) {
      problems.emplace_back(error.what());
      if (place == root_) break;
    }
  }
  return std::nullopt;
}

void Watch::report_lasting(const std::vector<std::string>& problems) {
  std::erase_if(problems_,
                [&](const auto& entry) { return std::ranges::count(problems, entry.first) == 0; });
  for (const std::string& problem : problems) {
    std::optional<Clock::time_point>& due =
        problems_.try_emplace(problem, deadline_after(3 * options_.settle_time)).first->second;
    if (!due || Clock::now() < *due) continue;
    due.reset();
    log(LogLevel::kWarning, "skipping a checkpoint: {}", problem);
  }
}

std::optional<Candidate> Watch::next() {
  std::vector<std::string> problems;
  std::optional<Candidate> found = find_later(problems);
  report_lasting(problems);
  if (!found) return std::nullopt;
  if (seen_ != found->stamps) {
    seen_ = found->stamps;
    settles_at_ = deadline_after(options_.settle_time);
  }
  return Clock::now() < settles_at_ ? std::nullopt : found;
}

}  // namespace weightwire
