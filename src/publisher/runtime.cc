#include "publisher/runtime.h"

#include "base/log.h"

namespace weightwire {

PublisherRuntime::PublisherRuntime(const net::Address& address, PublisherOptions options,
                                   const Shards& shards)
    : address_(address),
      options_(std::move(options)),
      backend_(open_backend(shards, options_.threads, /*written=*/false)),
      encoder_(shards, *backend_, options_),
      loop_([this](const Failure& failure) { on_failure(failure); }) {
  try {
    for (Worker* worker : {&packer_, &waiter_}) {
      loop_.offload(*worker, [this] { backend_->adopt_thread(); }, [] {});
    }
    loop_.call([this] { start(); });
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

void PublisherRuntime::start() {
  backend_->adopt_thread();

  const bool coordinates = options_.rank == 0;
  greeter_.emplace(loop_, coordinates ? address_ : net::Address{address_.host, 0}, options_.run,
                   [this](const wire::HelloT& hello, net::Socket& socket) {
                     if (!control_) fail<ConnectionError>("the trainer failed to start");
                     if (failure_) throw_failure(*failure_);
                     if (hello.role == wire::Role::Control) return control_->accept(socket);
                     feeds_->accept(hello, socket);
                   });
  feeds_.emplace(loop_, packer_, encoder_, options_, [this] { passes_->on_progress(); });

  const auto deliver = [this](const Message& message) { on_control(message); };
  if (coordinates) {
    address_ = greeter_->address();
    control_ = std::make_unique<ControlServer>(options_, deliver);
  } else {
    control_ = std::make_unique<ControlClient>(loop_, address_, options_, deliver);
  }
  passes_.emplace(
      Passes::Context{loop_, packer_, waiter_, encoder_, *feeds_, *control_, *board_, options_});
  control_->send(join_request());
}

wire::JoinTrainerT PublisherRuntime::join_request() const {
  wire::JoinTrainerT join;
  join.rank = options_.rank;
  join.world_size = options_.world_size;
  join.source = std::make_unique<wire::SourceT>(feeds_->describe(greeter_->address()));
  write_layout(encoder_.quantizer().shards().layout(), join.tensors, join.slabs);
  for (const SharedScales& run : encoder_.quantizer().shared_runs()) {
    join.shared_scales.emplace_back(run.first, run.count, run.tensor);
  }
  return join;
}

PublisherStats PublisherRuntime::stats() const {
  PublisherStats stats = encoder_.memory_stats();
  stats.bytes_sent = feeds_->bytes_sent();
  return stats;
}

std::shared_ptr<const Board::Step> PublisherRuntime::publish(std::int64_t step, Stream stream) {
  backend_->require_not_capturing(stream);
  const auto turn = std::make_shared<std::promise<PassSpace>>();
  std::future<PassSpace> granted = turn->get_future();
  loop_.post([this, step, turn] { passes_->request_turn(step, turn); });
  const PassSpace space = granted.get();

  std::shared_ptr<const Board::Step> opened = board_->open_step(step);
  try {
    encoder_.diff(space.window, stream);
    if (options_.baseline == Baseline::kNone) backend_->wait_for_passes();
  } catch (...) {
    // The baseline may have moved, and no delta says how.
    loop_.call([this, failure = current_failure()] { on_failure(failure); });
    throw;
  }
  loop_.post([this, step, space] { passes_->on_enqueued(step, space); });
  if (options_.baseline == Baseline::kNone) {
    const auto done = std::make_shared<std::promise<void>>();
    std::future<void> sent = done->get_future();
    loop_.post([this, done] { passes_->wait_until_sent(done); });
    sent.get();
  }
  return opened;
}

void PublisherRuntime::rebind(const std::vector<Relocation>& relocations) {
  // Packs and late phases read the views on these two threads.
  backend_->wait_for_passes();
  waiter_.call([&] { packer_.call([&] { encoder_.relocate(relocations); }); });
}

void PublisherRuntime::on_control(const Message& message) {
  dispatch(
      message,
      [this](const wire::WelcomeT& welcome) {
        board_->set_epoch(welcome.epoch);
        feeds_->set_epoch(welcome.epoch);
      },
      [this](const wire::VerdictT& verdict) {
        if (!verdict.problem.empty() && options_.rank == 0) {
          log(LogLevel::kWarning, "step {} is refused: {}", verdict.step, verdict.problem);
        }
        board_->on_verdict(verdict);
        feeds_->source().on_verdict(verdict.step, verdict.problem.empty());
        passes_->on_progress();
      },
      [this](const wire::SharedT& shared) { encoder_.set_shared(shared.slabs); },
      [this](const wire::ScalesT& scales) { passes_->on_scales(scales); },
      [this](const wire::ProgressT& progress) { board_->on_progress(progress); },
      [this](const wire::RefusalT& refusal) { on_failure(failure_in(refusal)); });
}

void PublisherRuntime::on_failure(const Failure& failure) {
  if (failure_) return;
  log(LogLevel::kInfo, "the publisher has stopped: {}", failure.message);
  failure_ = failure;
  board_->stop(failure);
  if (passes_) passes_->stop(failure);
  // Later, as the coordinator may be the caller.
  loop_.post([this] {
    if (!control_) return;
    control_->refuse_all(*failure_);
    feeds_->refuse_all({ErrorKind::kConnection, failure_->message});
  });
}

}  // namespace weightwire
