#include "publisher/board.h"

#include <algorithm>

#include "base/units.h"

namespace weightwire {
namespace {

constexpr std::size_t kDeparturesKept = 256;

Stage stage_of(const wire::ProgressT& progress, std::int64_t step) {
  if (progress.live >= step) return Stage::kLive;
  return progress.staged >= step ? Stage::kStaged : Stage::kCommitted;
}

std::string describe_step(std::int64_t step) {
  return step == kNoStep ? "nothing" : fmt::format("step {}", step);
}

}  // namespace

std::shared_ptr<const Board::Step> Board::open_step(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  newest_ = step;
  return undecided_.emplace_back(std::make_shared<Step>(Step{step}));
}

void Board::set_epoch(std::uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  epoch_ = epoch;
}

void Board::on_diffed(std::int64_t step, std::uint64_t changed_elements) {
  const std::lock_guard lock(mutex_);
  for (const auto& open : undecided_) {
    if (open->step == step) open->changed_elements = changed_elements;
  }
}

void Board::on_verdict(const wire::VerdictT& verdict) {
  const std::lock_guard lock(mutex_);
  if (verdict.problem.empty()) committed_ = verdict.step;
  if (undecided_.empty() || undecided_.front()->step != verdict.step) {
    return;  // this rank skipped it
  }
  undecided_.front()->verdict = verdict;
  undecided_.pop_front();
  changed_.notify_all();
}

void Board::on_progress(const wire::ProgressT& progress) {
  const std::lock_guard lock(mutex_);
  Replica& replica = replicas_[progress.replica];
  if (replica.progress.gone) std::erase(departed_, progress.replica);
  if (progress.gone) {
    replica.progress.gone = true;
    replica.progress.error = "it left: " + progress.error;
    replica.left_at = newest_;
    departed_.push_back(progress.replica);
  } else {
    replica.progress = progress;
  }
  if (departed_.size() > kDeparturesKept) {
    replicas_.erase(departed_.front());
    departed_.pop_front();
  }
  changed_.notify_all();
}

void Board::stop(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
  changed_.notify_all();
}

void Board::throw_if_stopped() const {
  const std::lock_guard lock(mutex_);
  if (failure_) throw_failure(*failure_);
}

bool Board::has_reached(const Step& step, Stage until, std::optional<int> min_replicas) const {
  if (!step.verdict) return false;
  if (until == Stage::kCommitted) return true;
  int reached = 0;
  int missing = 0;
  for (const auto& [name, replica] : replicas_) {
    if (stage_of(replica.progress, step.step) >= until) {
      ++reached;
    } else if (!replica.progress.gone) {
      ++missing;
    }
  }
  return min_replicas ? reached >= *min_replicas : missing == 0;
}

Outcome Board::wait(const Step& step, Stage until, Seconds timeout,
                    std::optional<int> min_replicas) const {
  std::unique_lock lock(mutex_);
  const auto refused = [&] { return step.verdict && !step.verdict->problem.empty(); };
  changed_.wait_until(lock, deadline_after(timeout), [&] {
    return failure_ || refused() || has_reached(step, until, min_replicas);
  });
  if (refused()) {
    throw_failure({static_cast<ErrorKind>(step.verdict->kind),
                   fmt::format("step {} was refused, and no engine will serve it: {}", step.step,
                               step.verdict->problem)});
  }
  if (has_reached(step, until, min_replicas)) return outcome_of(step);
  if (failure_) throw_failure(*failure_);
  fail<TimeoutError>("after {:g} s, step {} {}", timeout.count(), step.step,
                     describe_wait(step, until, min_replicas));
}

Outcome Board::outcome_of(const Step& step) const {
  Outcome outcome{{epoch_, step.step}, step.changed_elements.value_or(0), {}};
  for (const auto& [name, replica] : replicas_) {
    if (replica.progress.gone && replica.left_at < step.step) continue;
    const Stage stage = stage_of(replica.progress, step.step);
    outcome.replicas.push_back({name, stage, stage == Stage::kLive ? "" : replica.progress.error});
  }
  return outcome;
}

std::string Board::describe_wait(const Step& step, Stage until,
                                 std::optional<int> min_replicas) const {
  if (!step.changed_elements) {
    return "is not committed: its pass has not ended on this rank's stream, or waits for another "
           "rank's FP8 scales";
  }
  if (!step.verdict) return "is not committed: another trainer rank has not published it";
  std::vector<std::string> behind;
  for (const auto& [name, replica] : replicas_) {
    const wire::ProgressT& progress = replica.progress;
    if (stage_of(progress, step.step) >= until) continue;
    if (progress.gone && replica.left_at < step.step) continue;
    behind.push_back(fmt::format("replica '{}' has staged {} and serves {}{}{}", name,
                                 describe_step(progress.staged), describe_step(progress.live),
                                 progress.error.empty() ? "" : ": ", progress.error));
  }
  if (behind.empty()) behind.emplace_back("too few replicas are connected");
  return fmt::format("is not {} on {} replicas: {}", until == Stage::kLive ? "live" : "staged",
                     min_replicas ? std::to_string(*min_replicas) : "all", fmt::join(behind, "; "));
}

void Board::wait_until_delivered(Seconds timeout) const {
  std::unique_lock lock(mutex_);
  const auto is_behind = [this](const auto& entry) {
    const wire::ProgressT& progress = entry.second.progress;
    return progress.error.empty() && progress.staged < committed_;
  };
  changed_.wait_until(lock, deadline_after(timeout), [&] {
    return failure_ ||
           (undecided_.empty() && std::none_of(replicas_.begin(), replicas_.end(), is_behind));
  });
}

}  // namespace weightwire
