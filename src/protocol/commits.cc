#include "protocol/commits.h"

#include <algorithm>

namespace weightwire {

std::vector<wire::VerdictT> Commits::on_published(std::uint32_t rank,
                                                  const wire::PublishedT& published) {
  if (published.step <= newest_[rank]) reject(published);
  newest_[rank] = published.step;
  Tally& tally = open_[published.step];
  tally.published.resize(newest_.size());
  tally.published[rank] = true;
  if (tally.problem.empty()) tally.problem = published.problem;

  std::vector<wire::VerdictT> verdicts;
  const std::int64_t all_past = *std::min_element(newest_.begin(), newest_.end());
  while (!open_.empty() && open_.begin()->first <= all_past) {
    const auto& [step, closed] = *open_.begin();
    wire::VerdictT& verdict = verdicts.emplace_back(wire::VerdictT{.step = step});
    const auto skipper = std::find(closed.published.begin(), closed.published.end(), false);
    if (skipper != closed.published.end()) {
      verdict.kind = static_cast<std::uint8_t>(ErrorKind::kUsage);
      verdict.problem =
          fmt::format("trainer rank {} skipped it; all ranks must publish the same steps",
                      skipper - closed.published.begin());
    } else if (!closed.problem.empty()) {
      verdict.kind = static_cast<std::uint8_t>(ErrorKind::kNonFinite);
      verdict.problem = closed.problem;
    } else {
      committed_ = step;
    }
    decided_ = step;
    open_.erase(open_.begin());
  }
  return verdicts;
}

}  // namespace weightwire
