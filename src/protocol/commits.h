#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "protocol/messages.h"

namespace weightwire {

/// Decides steps: one is committed if every trainer rank published it, and all found it finite.
class Commits {
 public:
  explicit Commits(std::uint32_t world_size) : newest_(world_size, kNoStep) {}

  /// Returns the verdicts that this report settles, in order of step.
  std::vector<wire::VerdictT> on_published(std::uint32_t rank, const wire::PublishedT& published);

  [[nodiscard]] std::int64_t decided() const { return decided_; }
  [[nodiscard]] std::int64_t committed() const { return committed_; }

 private:
  struct Tally {
    std::vector<bool> published;
    std::string problem;
  };

  /// Each rank's newest step.
  std::vector<std::int64_t> newest_;
  std::map<std::int64_t, Tally> open_;
  std::int64_t decided_ = kNoStep;
  std::int64_t committed_ = kNoStep;
};

}  // namespace weightwire
