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
                                     const Shards& shards)
    : address_(address),
      options_(std::move(options)),
      backend_(open_backend(shards, options_.threads, /*write=*/true)),
      ledger_("the trainer at " + address.text(), options_.world_size == 1),
      loop_([this](const Failure& failure) { ledger_.stop(failure); }) {
  try {
    shards.require_disjoint_memory();
    if (options_.replica.empty()) options_.replica = default_replica_name();
    for (Worker* worker : {&checker_, &waiter_}) {
      loop_.offload(*worker, [this] { backend_->adopt_thread(); }, [] {});
    }
    loop_.call([&] { start(shards); });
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

void SubscriberRuntime::start(const Shards& shards) {
  backend_->adopt_thread();
  staging_.emplace(loop_, *backend_, shards, options_);
  intake_.emplace(Intake{loop_, checker_, *backend_, shards, options_, *staging_, ledger_,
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

void SubscriberRuntime::apply(Batches batches, Stream stream) {
  const std::lock_guard lock(applying_);
  try {
    for (const Batch& batch : batches) backend_->install(batch.chunks, stream);
  } catch (...) {
    ledger_.stop(current_failure());
    ledger_.on_applied(std::move(batches));
    throw;
  }
  ledger_.on_applied(std::move(batches));
  doorbell_->ring();
}

std::optional<Update> SubscriberRuntime::install(Stream stream) {
  if (options_.world_size != 1) {
    fail<UsageError>(
        "a replica of {} ranks must switch together: call ready() on one rank, and "
        "install(version) on each",
        options_.world_size);
  }
  backend_->require_not_capturing(stream);
  Batches batches = ledger_.take_newest();
  if (batches.empty()) return std::nullopt;
  apply(std::move(batches), stream);
  return ledger_.report();
}

Update SubscriberRuntime::install(const Version& version, Stream stream) {
  backend_->require_not_capturing(stream);
  if (Batches batches = ledger_.take_through(version); !batches.empty()) {
    apply(std::move(batches), stream);
  }
  return ledger_.report();
}

Update SubscriberRuntime::sync(Seconds timeout, std::optional<std::int64_t> at_least,
                               Stream stream) {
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
    if (batches.empty()) return ledger_.report();
    apply(std::move(batches), stream);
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
