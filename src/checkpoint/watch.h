// Picks the checkpoints to serve under one path, and logs why it passes over others.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "checkpoint/candidate.h"
#include "weightwire/checkpoint.h"

namespace weightwire {

class Watch {
 public:
  /// Finds the first. Throws CheckpointError, with the reason why there is none.
  Watch(std::filesystem::path root, const CheckpointOptions& options);

  [[nodiscard]] const Candidate& served() const { return served_; }
  /// A later checkpoint with the same tensors, which has stayed unchanged for long enough.
  std::optional<Candidate> next();
  void set_served(Candidate checkpoint);

 private:
  [[nodiscard]] std::vector<std::filesystem::path> places() const;
  [[nodiscard]] Candidate examine(const std::filesystem::path& place) const;
  [[nodiscard]] Candidate first() const;
  std::optional<Candidate> find_later(std::vector<std::string>& problems);
  void report_lasting(const std::vector<std::string>& problems);

  std::filesystem::path root_;
  CheckpointOptions options_;
  /// Of the last numbered folder that was served.
  std::optional<std::int64_t> number_;
  std::int64_t folder_written_ns_ = 0;
  Candidate served_;
  std::vector<FileStamp> seen_;
  Clock::time_point settles_at_;
  /// When to log each. Most are of a checkpoint that is being written, and pass before then.
  std::map<std::string, std::optional<Clock::time_point>> problems_;
};

}  // namespace weightwire
