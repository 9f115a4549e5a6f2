#include "subscriber/ledger.h"

#include <algorithm>

#include "base/units.h"

namespace weightwire {
namespace {

// Each holds a History, so an engine that never installs must not collect them for ever.
constexpr std::size_t kMaxVersionsWaiting = 256;

}  // namespace

void Ledger::on_welcome(std::uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  replica_needs_sync_ = false;
  if (std::exchange(epoch_, epoch) == epoch) return;
  latest_.reset();
  if (sync_ && sync_->query != 0) sync_->target.reset();
}

void Ledger::on_connected(std::string transport, std::string note) {
  const std::lock_guard lock(mutex_);
  connected_ = true;
  ever_linked_ |= !transport.empty();
  last_error_.reset();
  stats_.transport = std::move(transport);
  stats_.transport_note = std::move(note);
  changed_.notify_all();
}

Batches Ledger::on_disconnected(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  connected_ = blocked_ = false;
  last_error_ = failure;
  Batches unfinished;
  unfinished.splice(unfinished.end(), waiting_, after_newest_version(), waiting_.end());
  changed_.notify_all();
  return unfinished;
}

void Ledger::on_committed(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  if (step > (latest_ ? latest_->step : kNoStep)) latest_ = Version{epoch_, step};
  changed_.notify_all();
}

void Ledger::on_replica_ready(const wire::ReadyT& ready) {
  const std::lock_guard lock(mutex_);
  replica_ready_ =
      ready.step == kNoStep ? std::nullopt : std::optional(Version{epoch_, ready.step});
  replica_needs_sync_ = ready.needs_sync;
  changed_.notify_all();
}

void Ledger::on_answer(std::uint64_t query, std::int64_t step) {
  const std::lock_guard lock(mutex_);
  if (sync_ && sync_->query == query) sync_->target = step;
  changed_.notify_all();
}

void Ledger::push(Batch batch) {
  const std::lock_guard lock(mutex_);
  if (batch.version) ++versions_waiting_;
  waiting_.push_back(std::move(batch));
  changed_.notify_all();
}

void Ledger::on_passed(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(passed_, step) != step) changed_.notify_all();
}

Batches Ledger::drop_staged(Contents contents) {
  const std::lock_guard lock(mutex_);
  versions_waiting_ = 0;
  blocked_ = false;
  passed_ = kNoStep;
  ever_linked_ &= connected_;  // the trainer has not checked these views
  if (contents == Contents::kUnknown) live_ = taken_ = agreed_ = std::nullopt;
  return std::exchange(waiting_, {});
}

std::optional<Version> Ledger::newest_staged_locked() const {
  return versions_waiting_ == 0 ? std::nullopt : std::prev(after_newest_version())->version;
}

std::optional<Version> Ledger::newest_staged() const {
  const std::lock_guard lock(mutex_);
  return newest_staged_locked();
}

bool Ledger::wait_until_staged(const Version& version, Clock::time_point deadline) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] {
    return stopped_ || !connected_ || blocked_ || epoch_ != version.epoch ||
           passed_ >= version.step;
  });
  return std::ranges::find(waiting_, version, &Batch::version) != waiting_.end();
}

void Ledger::set_table_bytes(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  stats_.device_bytes = bytes;
}

void Ledger::stop(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (!stopped_) stopped_ = failure;
  // A device that has failed may have dropped an install that was already enqueued.
  if (failure.kind == ErrorKind::kDevice) live_.reset();
  changed_.notify_all();
}

Batches Ledger::take_applied() {
  const std::lock_guard lock(mutex_);
  return std::exchange(applied_, {});
}

void Ledger::on_released(std::size_t batches) {
  const std::lock_guard lock(mutex_);
  unreleased_ -= batches;
  changed_.notify_all();
}

void Ledger::wait_until_released(Seconds timeout) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline_after(timeout),
                      [this] { return stopped_ || unreleased_ == 0; });
}

Ledger::Demand Ledger::demand() const {
  const std::lock_guard lock(mutex_);
  return {{.streaming = sync_ && !taken_, .paused = versions_waiting_ >= kMaxVersionsWaiting},
          sync_ && !sync_->target ? sync_->query : 0};
}

wire::StandingT Ledger::standing(bool blocked, const std::optional<Version>& installed) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(blocked_, blocked) != blocked) changed_.notify_all();
  wire::StandingT standing;
  const auto note = [&](const std::optional<Version>& version) {
    if (version && version->epoch == epoch_) standing.installable.push_back(version->step);
  };
  if (hook_ != Hook::kDue) announced_ = live_locked() ? installed : std::nullopt;
  if (announced_ && announced_->epoch == epoch_) standing.live = announced_->step;
  note(taken_);
  for (const Batch& batch : waiting_) note(batch.version);
  standing.full =
      !sync_ && unreleased_ == 0 && (blocked || versions_waiting_ >= kMaxVersionsWaiting);
  standing.needs_sync = !sync_ && stalled();
  return standing;
}

bool Ledger::stalled() const {
  // What fills staging may be a refused step, which is no reason to give up a good version.
  const bool outdated = !live_ || (latest_ && latest_ != live_);
  return blocked_ && outdated && versions_waiting_ == 0 && unreleased_ == 0;
}

std::optional<Version> Ledger::tip() const {
  const std::lock_guard lock(mutex_);
  return waiting_.empty() ? taken_ : waiting_.back().version;
}

void Ledger::throw_if_stopped() const {
  if (stopped_) throw_failure(*stopped_);
}

bool Ledger::is_refused() const {
  return last_error_ && last_error_->kind != ErrorKind::kConnection;
}

void Ledger::wait_until_connected(Seconds timeout) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline_after(timeout),
                      [this] { return connected_ || stopped_ || is_refused(); });
  throw_if_stopped();
  if (connected_) return;
  if (is_refused()) throw_failure(*last_error_);
  fail<ConnectionError>(
      "could not connect to {} within {:g} s: {}. Start the publisher, check its address, or raise "
      "connect_timeout",
      trainer_, timeout.count(), last_error_ ? last_error_->message : "no answer");
}

Batches::const_iterator Ledger::after_newest_version() const {
  return std::find_if(waiting_.rbegin(), waiting_.rend(),
                      [](const Batch& batch) { return batch.version; })
      .base();
}

Batches Ledger::take_until(Batches::const_iterator end) {
  Batches taken;
  taken.splice(taken.end(), waiting_, waiting_.begin(), end);
  for (const Batch& batch : taken) {
    taken_ = batch.version;
    if (batch.version) --versions_waiting_;
  }
  unreleased_ += taken.size();
  if (!taken_) live_.reset();
  return taken;
}

Batches Ledger::take_newest() {
  const std::lock_guard lock(mutex_);
  throw_if_stopped();
  return versions_waiting_ == 0 ? Batches() : take_until(after_newest_version());
}

Batches Ledger::take_through(const Version& version) {
  const std::lock_guard lock(mutex_);
  throw_if_stopped();
  if (live_ == version) {
    agreed_ = version;
    return {};
  }
  const auto last = std::find_if(waiting_.begin(), waiting_.end(),
                                 [&](const Batch& batch) { return batch.version == version; });
  if (last == waiting_.end()) {
    fail<UsageError>(
        "version {} is not staged on this rank, which serves {}; install what ready() gives",
        version.cache_key(), live_ ? live_->cache_key() : "none");
  }
  agreed_ = version;
  return take_until(std::next(last));
}

void Ledger::on_applied(Batches batches, bool hooked) {
  const std::lock_guard lock(mutex_);
  live_ = stopped_ ? std::nullopt : batches.back().version;
  if (live_) {
    live_history_.swap(batches.back().history);  // the older one is freed on the loop thread
    live_serial_ = batches.back().serial;
    if (hooked && hook_ == Hook::kDone) hook_ = Hook::kDue;
  }
  applied_.splice(applied_.end(), batches);
}

std::optional<Update> Ledger::unrefreshed() const {
  const std::lock_guard lock(mutex_);
  if (hook_ == Hook::kDone || !live_) return std::nullopt;
  return Update(*live_, live_history_, refreshed_serial_);
}

void Ledger::on_refreshed(bool succeeded) {
  const std::lock_guard lock(mutex_);
  hook_ = succeeded ? Hook::kDone : Hook::kFailed;
  if (succeeded) refreshed_serial_ = live_serial_;
  if (!succeeded) agreed_.reset();
}

Update Ledger::report() {
  const std::lock_guard lock(mutex_);
  throw_if_stopped();
  return {live_.value(), live_history_, std::exchange(reported_serial_, live_serial_)};
}

void Ledger::begin_sync(std::optional<std::int64_t> at_least) {
  const std::lock_guard lock(mutex_);
  sync_ = Sync{at_least, at_least ? 0 : ++queries_};
}

void Ledger::end_sync() {
  const std::lock_guard lock(mutex_);
  sync_.reset();
  replica_needs_sync_ = false;
}

bool Ledger::sync_is_done() const {
  return sync_->target && live_ && live_->epoch == epoch_ && live_->step >= *sync_->target;
}

Batches Ledger::take_for_sync(Clock::time_point deadline, Seconds timeout) {
  std::unique_lock lock(mutex_);
  // The live version is given up only when nothing else gets any further.
  const auto can_stream = [this] { return !waiting_.empty() && (!live_ || stalled()); };
  changed_.wait_until(lock, deadline, [&] {
    return stopped_ || sync_is_done() || versions_waiting_ != 0 || can_stream() || is_refused();
  });
  throw_if_stopped();
  if (sync_is_done()) return {};
  // Past the deadline, only what ends the sync is taken, or a busy trainer could prolong it.
  const bool in_time = Clock::now() < deadline;
  if (versions_waiting_ != 0) {
    const auto end = after_newest_version();
    const Version& newest = std::prev(end)->version.value();
    if (in_time || (sync_->target && newest.epoch == epoch_ && newest.step >= *sync_->target)) {
      return take_until(end);
    }
  }
  if (in_time && can_stream()) return take_until(waiting_.end());
  if (is_refused()) throw_failure(*last_error_);
  fail<TimeoutError>("sync gave up after {:g} s: {}. This rank serves {}", timeout.count(),
                     describe_sync(), live_ ? fmt::format("step {}", live_->step) : "no version");
}

std::string Ledger::describe_sync() const {
  if (!connected_) {
    return fmt::format("{} is not connected ({})", trainer_,
                       last_error_ ? last_error_->message : "dialling");
  }
  if (stats_.transport.empty()) return fmt::format("some ranks of {} have not started", trainer_);
  if (!latest_) return fmt::format("{} has committed no step yet", trainer_);
  if (!sync_->target) {
    return fmt::format("{} has not yet committed the step that it is publishing", trainer_);
  }
  if (latest_->step < *sync_->target) {
    return fmt::format("{} has committed step {}, and not yet step {}", trainer_, latest_->step,
                       *sync_->target);
  }
  return fmt::format(
      "step {} has not fully arrived from {} over {}; the link is slow, or the trainer's newer "
      "steps "
      "were refused",
      *sync_->target, trainer_, stats_.transport);
}

std::optional<Version> Ledger::ready_locked() const {
  if (!one_rank_) {
    // The coordinator's word lags behind this rank's installs, and outlives the coordinator.
    const auto is_it = [this](const Batch& batch) { return batch.version == replica_ready_; };
    const bool installable =
        taken_ == replica_ready_ || std::any_of(waiting_.begin(), waiting_.end(), is_it);
    return installable && replica_ready_ != agreed_ ? replica_ready_ : std::nullopt;
  }
  return versions_waiting_ == 0 && hook_ == Hook::kFailed ? live_ : newest_staged_locked();
}

std::optional<Version> Ledger::ready() const {
  const std::lock_guard lock(mutex_);
  return ready_locked();
}

std::optional<Version> Ledger::wait_ready(Seconds timeout) const {
  std::unique_lock lock(mutex_);
  // A fault that start() returned too early to see.
  const auto never_worked = [this] { return !ever_linked_ && is_refused(); };
  changed_.wait_until(lock, deadline_after(timeout),
                      [&] { return stopped_ || never_worked() || ready_locked(); });
  throw_if_stopped();
  if (never_worked()) throw_failure(*last_error_);
  return ready_locked();
}

std::optional<Version> Ledger::live_locked() const {
  return hook_ == Hook::kFailed ? std::nullopt : live_;
}

std::optional<Version> Ledger::live() const {
  const std::lock_guard lock(mutex_);
  return live_locked();
}

std::optional<Version> Ledger::latest() const {
  const std::lock_guard lock(mutex_);
  return latest_;
}

bool Ledger::connected() const {
  const std::lock_guard lock(mutex_);
  return connected_;
}

State Ledger::state() const {
  const std::lock_guard lock(mutex_);
  if (!live_locked() || stalled() || (connected_ && replica_needs_sync_)) return State::kNeedsSync;
  if (!connected_ || stopped_) return State::kDisconnected;
  return live_ == latest_ ? State::kCurrent : State::kBehind;
}

SubscriberStats Ledger::stats() const {
  const std::lock_guard lock(mutex_);
  SubscriberStats stats = stats_;
  if (const std::optional<Failure>& error = stopped_ ? stopped_ : last_error_) {
    stats.last_error = error->message;
  }
  return stats;
}

}  // namespace weightwire
