#include "publisher/runtime.h"

#include "base/log.h"

namespace weightwire {

PublisherRuntime::PublisherRuntime(const net::Address& address, PublisherOptions options,
                                   const Shards& shards)
    : address_(address),
      options_(std::move(options)),
      backend_(open_backend(shards, options_.threads, /*write=*/false)),
      encoder_(shards, *backend_, options_.device_budget),
      loop_([this](const Failure& failure) { on_failure(failure); }) {
  try {
    for (Worker* worker : {&packer_, &waiter_}) {
      loop_.offload(*worker, [this] { backend_->adopt_thread(); }, [] {});
    }
    loop_.call([&] { start(shards); });
    // Other ranks learn of faults from rank 0, later.
    if (options_.world_size == 1) board_->throw_if_stopped();
  } catch (...) {
    stop_threads();
    throw;
  }
}

void PublisherRuntime::end_waits() {
  board_->wait_until_delivered(options_.laggard_timeout);
  board_->stop({ErrorKind::kUsage, "the publisher is closed"});
}

PublisherRuntime::~PublisherRuntime() {
  stop_threads();
  finish_passes(*backend_);
}

void PublisherRuntime::stop_threads() {
  loop_.stop();
  packer_.stop();
  waiter_.stop();
}

void PublisherRuntime::start(const Shards& shards) {
  backend_->adopt_thread();
  turn_deadline_.emplace(loop_);
  const bool coordinates = options_.rank == 0;
  greeter_.emplace(loop_, coordinates ? address_ : net::Address{address_.host, 0}, options_.run,
                   [this](const wire::HelloT& hello, net::Socket& socket) {
                     if (!control_) fail<ConnectionError>("the trainer failed to start");
                     if (failure_) throw_failure(*failure_);
                     if (hello.role == wire::Role::Control) return control_->accept(socket);
                     feeds_->accept(hello, socket);
                   });
  feeds_.emplace(loop_, packer_, encoder_, options_, [this] { grant_turn_if_due(); });

  const auto deliver = [this](const Message& message) { on_control(message); };
  if (coordinates) {
    address_ = greeter_->address();
    control_ = std::make_unique<ControlServer>(options_, deliver);
  } else {
    control_ = std::make_unique<ControlClient>(loop_, address_, options_, deliver);
  }
  wire::JoinTrainerT join;
  join.rank = options_.rank;
  join.world_size = options_.world_size;
  join.source = std::make_unique<wire::SourceT>(feeds_->describe(greeter_->address()));
  write_layout(shards.layout(), join.tensors, join.slabs);
  control_->send(std::move(join));
}

PublisherStats PublisherRuntime::stats() const {
  PublisherStats stats = encoder_.memory_stats();
  stats.bytes_sent = feeds_->bytes_sent();
  return stats;
}

std::shared_ptr<const Board::Step> PublisherRuntime::publish(std::int64_t step, Stream stream) {
  backend_->require_not_capturing(stream);
  const Turn turn{step, std::make_shared<std::promise<PassSpace>>()};
  std::future<PassSpace> granted = turn.space->get_future();
  loop_.post([this, turn] { request_turn(turn); });
  const PassSpace space = granted.get();

  std::shared_ptr<const Board::Step> opened = board_->open_step(step);
  try {
    encoder_.diff(space.window, stream);
  } catch (...) {
    // The baseline may have moved, and no delta says how.
    loop_.call([this, failure = current_failure()] { on_failure(failure); });
    throw;
  }
  loop_.offload(
      waiter_, [this, space] { return encoder_.collect(space.manifest); },
      [this, step](const DiffTotals& totals) { end_pass(step, totals); });
  return opened;
}

void PublisherRuntime::request_turn(Turn turn) {
  turn_ = std::move(turn);
  if (failure_) return deny_turn(*failure_);
  turn_deadline_->start(options_.peer_timeout, [this] {
    deny_turn({ErrorKind::kTimeout,
               fmt::format("step {} was not published: after {:g} s, the pass of the step before "
                           "has not ended on its stream",
                           turn_->step, options_.peer_timeout.count())});
  });
  grant_turn_if_due();
}

void PublisherRuntime::grant_turn_if_due() {
  Source& source = feeds_->source();
  if (!turn_ || source.pass_running()) return;
  if (!std::exchange(turn_->readers_chosen, true)) {
    source.choose_readers();
    turn_deadline_->start(options_.laggard_timeout, [this] {
      log(LogLevel::kWarning, "step {} no longer waits for a slow replica, which must catch up",
          turn_->step);
      turn_->readers_given_up = true;
      grant_turn_if_due();
    });
  }
  if (!turn_->readers_given_up && source.has_readers()) return;

  turn_deadline_->cancel();
  control_->on_begun(turn_->step);
  const PassSpace space = source.begin_pass(turn_->step);
  const auto grant = [promise = turn_->space, space] { promise->set_value(space); };
  turn_.reset();
  // Packs under way may be reading what the pass will overwrite.
  feeds_->packing() ? packer_.post(grant) : grant();
}

void PublisherRuntime::deny_turn(const Failure& failure) {
  turn_deadline_->cancel();
  try {
    throw_failure(failure);
  } catch (...) {
    turn_->space->set_exception(std::current_exception());
  }
  turn_.reset();
}

void PublisherRuntime::end_pass(std::int64_t step, const DiffTotals& totals) {
  if (failure_) return;
  board_->on_diffed(step, totals.changed_elements);
  feeds_->source().end_pass(totals);
  wire::PublishedT report{.step = step};
  if (totals.nonfinite != 0) {
    report.problem =
        fmt::format("{}, on trainer rank {}", encoder_.describe_nonfinite(totals), options_.rank);
    log(LogLevel::kWarning, "step {} is refused: {}", step, report.problem);
  }
  control_->send(report);
  grant_turn_if_due();
}

void PublisherRuntime::on_control(const Message& message) {
  dispatch(
      message,
      [this](const wire::WelcomeT& welcome) {
        board_->set_epoch(welcome.epoch);
        feeds_->set_epoch(welcome.epoch);
      },
      [this](const wire::VerdictT& verdict) {
        board_->on_verdict(verdict);
        feeds_->source().on_verdict(verdict.step, verdict.problem.empty());
        grant_turn_if_due();
      },
      [this](const wire::ProgressT& progress) { board_->on_progress(progress); },
      [this](const wire::RefusalT& refusal) { on_failure(failure_in(refusal)); });
}

void PublisherRuntime::on_failure(const Failure& failure) {
  if (failure_) return;
  log(LogLevel::kInfo, "the publisher has stopped: {}", failure.message);
  failure_ = failure;
  board_->stop(failure);
  if (turn_) deny_turn(failure);
  // Later, as the coordinator may be the caller.
  loop_.post([this] {
    if (!control_) return;
    control_->refuse_all(*failure_);
    feeds_->refuse_all({ErrorKind::kConnection, failure_->message});
  });
}

}  // namespace weightwire
