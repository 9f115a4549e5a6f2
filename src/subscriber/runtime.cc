#include "subscriber/runtime.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "peer/options.h"

namespace weightwire {
namespace {

std::string default_replica_name() {
  static std::atomic<int> count = 0;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}-{}-{}", host.data(), getpid(), count++);
}

}  // namespace

SubscriberRuntime::SubscriberRuntime(const net::Address& address, SubscriberOptions options,
                                     const Shards& shards, RefreshHook hook)
    : address_(address),
      options_(std::move(options)),
      backend_(open_backend(shards, options_.threads, /*written=*/true)),
      ledger_("the trainer at " + address.text(), options_.world_size == 1),
      shards_(&shards, [](const Shards* /*borrowed*/) {}),
      hook_(std::move(hook)),
      loop_([this](const Failure& failure) { ledger_.stop(failure); }) {
  try {
    if (options_.replica.empty()) options_.replica = default_replica_name();
    for (Worker* worker : {&checker_, &waiter_}) {
      loop_.offload(*worker, [this] { backend_->adopt_thread(); }, [] {});
    }
    loop_.call([this] { start(); });
    ledger_.wait_until_connected(options_.connect_timeout);
  } catch (...) {
    stop_threads();
    throw;
  }
}

void SubscriberRuntime::end_waits() {
  // The trainer may be waiting to hear that the last install is live.
  ledger_.wait_until_released(Seconds(1));
  ledger_.stop({ErrorKind::kUsage, "the subscriber is closed"});
}

SubscriberRuntime::~SubscriberRuntime() {
  stop_threads();
  finish_passes(*backend_);
}

void SubscriberRuntime::stop_threads() {
  loop_.stop();
  checker_.stop();
  waiter_.stop();
}

void SubscriberRuntime::start() {
  backend_->adopt_thread();
  staging_.emplace(loop_, *backend_, *shards_, options_);
  intake_.emplace(Intake{loop_, checker_, *backend_, shards_, options_, *staging_, ledger_,
                         bytes_received_, random_id(), [this] { refresh(); }});
  doorbell_.emplace(loop_, [this] { on_doorbell(); });
  redial_.emplace(loop_);
  dial();
}

void SubscriberRuntime::dial() {
  session_.emplace(*intake_, address_, [this](const Failure& failure) { on_session_end(failure); });
}

void SubscriberRuntime::on_session_end(const Failure& failure) {
  constexpr Seconds kShortest(0.01);
  constexpr Seconds kLongest(1);
  const bool was_connected = ledger_.connected();
  log(was_connected ? LogLevel::kWarning : LogLevel::kDebug,
      "not connected to the trainer at {}: {}", address_.text(), failure.message);
  session_->abandon();
  intake_->release(ledger_.on_disconnected(failure));
  session_.reset();
  // The next session joins with the new views, which the trainer checks then.
  if (intake_->rebalance) intake_->adopt_views();
  redial_delay_ = was_connected ? kShortest : std::clamp(redial_delay_ * 1.5, kShortest, kLongest);
  redial_->start(redial_delay_, [this] { dial(); });
}

void SubscriberRuntime::refresh() {
  if (session_) session_->refresh();
}

void SubscriberRuntime::on_doorbell() {
  const auto applied = std::make_shared<const Batches>(ledger_.take_applied());
  if (!applied->empty()) {
    loop_.offload(
        waiter_, [this] { backend_->wait_for_passes(); },
        [this, applied] {
          intake_->release(*applied);
          intake_->installed = applied->back().version;
          refresh();  // first, so that the ledger never sees a sink still blocked by these slots
          ledger_.on_released(applied->size());
          refresh();
        });
  }
  refresh();
}

bool SubscriberRuntime::apply(Batches batches, Stream stream) {
  const std::lock_guard lock(applying_);
  const bool installs = !batches.empty();
  try {
    for (const Batch& batch : batches) backend_->install(batch.chunks, stream);
  } catch (...) {
    ledger_.stop(current_failure());
    ledger_.on_applied(std::move(batches), false);
    throw;
  }
  if (installs) ledger_.on_applied(std::move(batches), hook_ != nullptr);
  const std::optional<Update> due = hook_ ? ledger_.unrefreshed() : std::nullopt;
  if (!due) {
    if (installs) doorbell_->ring();
    return installs;
  }
  const auto end_hook = [this](bool succeeded) {
    in_hook_ = false;
    ledger_.on_refreshed(succeeded);
    doorbell_->ring();
  };
  in_hook_ = true;
  try {
    hook_(*due, stream);
  } catch (...) {
    end_hook(false);
    throw;
  }
  end_hook(true);
  return true;
}

void SubscriberRuntime::require_outside_hook(const char* call) const {
  if (in_hook_) fail<UsageError>("{} was called from the refresh hook", call);
}

std::optional<Update> SubscriberRuntime::install(Stream stream) {
  if (options_.world_size != 1) {
    fail<UsageError>(
        "a replica of {} ranks must switch together: call ready() on one rank, and "
        "install(version) on each",
        options_.world_size);
  }
  require_outside_hook("install()");
  backend_->require_not_capturing(stream);
  if (!apply(ledger_.take_newest(), stream)) return std::nullopt;
  return ledger_.report();
}

Update SubscriberRuntime::install(const Version& version, Stream stream) {
  require_outside_hook("install()");
  backend_->require_not_capturing(stream);
  apply(ledger_.take_through(version), stream);
  return ledger_.report();
}

bool SubscriberRuntime::rebalance(const std::vector<NamedView>& views, Contents contents,
                                  Seconds timeout) {
  require_outside_hook("rebalance()");
  const Clock::time_point deadline = deadline_after(timeout);
  Shards added(shards_->owner());
  for (const NamedView& view : views) {
    added.add({view.name, view.tensor, {view.as.global_shape, view.as.offset}});
  }
  const auto request = std::make_shared<Rebalance>(
      Rebalance{std::make_shared<const Shards>(shards_->replacing(added)), contents});
  require_usable(added, *backend_, /*written=*/true);
  std::future<std::optional<Version>> done = request->done.get_future();
  loop_.call([&] {
    intake_->rebalance = request;
    if (!session_) return intake_->adopt_views();
    if (!session_->ask_for_plan()) {
      on_session_end({ErrorKind::kConnection, "its views have changed"});
    }
  });
  if (done.wait_until(deadline) != std::future_status::ready) {
    loop_.call([this] {
      if (intake_->rebalance) {
        on_session_end({ErrorKind::kConnection, "it sent no plan for the new views in time"});
      }
    });
  }
  const std::optional<Version> staged = done.get();
  shards_ = request->shards;
  // Another rank may have been told that it is ready.
  return contents == Contents::kLive && (!staged || ledger_.wait_until_staged(*staged, deadline));
}

Update SubscriberRuntime::sync(Seconds timeout, std::optional<std::int64_t> at_least,
                               Stream stream) {
  require_outside_hook("sync()");
  backend_->require_not_capturing(stream);
  const Clock::time_point deadline = deadline_after(timeout);
  const auto end_sync = [this](Ledger* ledger) {
    ledger->end_sync();
    doorbell_->ring();
  };
  ledger_.begin_sync(at_least);
  const std::unique_ptr<Ledger, decltype(end_sync)> syncing(&ledger_, end_sync);
  doorbell_->ring();
  while (true) {
    Batches batches = ledger_.take_for_sync(deadline, timeout);
    const bool done = batches.empty();
    apply(std::move(batches), stream);
    if (done) return ledger_.report();
  }
}

std::optional<Version> SubscriberRuntime::version() const {
  const std::lock_guard lock(applying_);
  return ledger_.live();
}

SubscriberStats SubscriberRuntime::stats() const {
  SubscriberStats stats = ledger_.stats();
  stats.device_bytes += staging_->device_bytes() + backend_->own_bytes();
  stats.host_bytes = staging_->host_bytes();
  stats.bytes_received = bytes_received_;
  return stats;
}

}  // namespace weightwire
