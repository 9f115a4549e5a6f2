// What the loop thread knows of steps and replicas, posted for tickets to wait on. Thread-safe.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "protocol/messages.h"
#include "weightwire/publisher.h"

namespace weightwire {

class Board {
 public:
  /// Guarded by the board's mutex.
  struct Step {
    std::int64_t step = kNoStep;
    std::optional<std::uint64_t> changed_elements = {};
    std::optional<wire::VerdictT> verdict = {};
  };

  std::shared_ptr<const Step> open_step(std::int64_t step);
  void set_epoch(std::uint64_t epoch);
  void on_diffed(std::int64_t step, std::uint64_t changed_elements);
  void on_verdict(const wire::VerdictT& verdict);
  void on_progress(const wire::ProgressT& progress);

  /// Ends all waits, now and later. The first failure stays.
  void stop(const Failure& failure);
  void throw_if_stopped() const;

  /// As Ticket::wait().
  Outcome wait(const Step& step, Stage until, Seconds timeout,
               std::optional<int> min_replicas) const;
  /// Waits until the last step is decided, and staged on every replica that reports no error.
  void wait_until_delivered(Seconds timeout) const;

 private:
  struct Replica {
    wire::ProgressT progress;
    /// If it is gone: the newest step that had been opened by then.
    std::int64_t left_at = kNoStep;
  };

  [[nodiscard]] bool has_reached(const Step& step, Stage until,
                                 std::optional<int> min_replicas) const;
  [[nodiscard]] Outcome outcome_of(const Step& step) const;
  [[nodiscard]] std::string describe_wait(const Step& step, Stage until,
                                          std::optional<int> min_replicas) const;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::uint64_t epoch_ = 0;
  std::int64_t newest_ = kNoStep;
  std::int64_t committed_ = kNoStep;
  std::deque<std::shared_ptr<Step>> undecided_;
  std::map<std::string, Replica> replicas_;
  /// The names of those that are gone, oldest first.
  std::deque<std::string> departed_;
  std::optional<Failure> failure_;
};

}  // namespace weightwire
