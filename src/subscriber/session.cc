#include "subscriber/session.h"

#include <algorithm>
#include <tuple>

#include "base/log.h"
#include "peer/options.h"

namespace weightwire {
namespace {

bool lists(const std::vector<std::string>& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

}  // namespace

Session::Session(Intake& intake, const net::Address& address, Connection::OnEnd on_end)
    : intake_(intake), on_end_(std::move(on_end)) {
  dialer_.emplace(intake.loop, address, intake.options.connect_timeout,
                  [this](net::Socket socket, const std::string& error) {
                    if (!socket) return end({ErrorKind::kConnection, error});
                    join(std::move(socket));
                  });
}

void Session::end(const Failure& failure) const {
  Connection::OnEnd{on_end_}(failure);  // a copy, as it destroys this session
}

void Session::join(net::Socket socket) {
  const SubscriberOptions& options = intake_.options;
  control_.emplace(
      std::move(socket), options.peer_timeout,
      [this](const Message& message) { on_control(message); },
      [this](const Failure& failure) { end(failure); }, &intake_.bytes_received);
  control_->send(wire::HelloT{.protocol = kProtocolVersion, .run = options.run});
  wire::JoinEngineT join;
  join.replica = options.replica;
  join.rank = options.rank;
  join.world_size = options.world_size;
  join.incarnation = intake_.incarnation;
  write_layout(intake_.shards->layout(), join.tensors, join.slabs);
  control_->send(std::move(join));
}

void Session::on_control(const Message& message) {
  Ledger& ledger = intake_.ledger;
  if (epoch_ == 0) {
    dispatch(message, [&](const wire::WelcomeT& welcome) {
      epoch_ = welcome.epoch;
      ledger.on_welcome(epoch_);
      ledger.on_committed(welcome.committed);
      if (welcome.waiting) ledger.on_connected("", "");
    });
  } else {
    dispatch(
        message, [&](const wire::PlanT& plan) { on_plan(plan); },
        [&](const wire::VerdictT& verdict) { ledger.on_committed(verdict.step); },
        [&](const wire::ReadyT& ready) { ledger.on_replica_ready(ready); },
        [&](const wire::AnswerT& answer) { ledger.on_answer(answer.id, answer.step); });
  }
  refresh();
}

void Session::on_plan(const wire::PlanT& plan) {
  if (sink_) return on_new_plan(plan);
  if (plan.sources.empty()) reject(plan);
  intake_.set_routes(read_routes(plan));
  open_links(plan);
}

bool Session::ask_for_plan() {
  if (!sink_ || linked_ != links_.size()) return false;
  wire::RelayoutT relayout;
  write_layout(intake_.rebalance->shards->layout(), relayout.tensors, relayout.slabs);
  control_->send(std::move(relayout));
  return true;
}

void Session::on_new_plan(const wire::PlanT& plan) {
  if (!intake_.rebalance) reject(plan);
  if (!plan.problem.empty()) {
    std::exchange(intake_.rebalance, nullptr)
        ->done.set_exception(std::make_exception_ptr(LayoutError(plan.problem)));
    return;
  }
  sink_->restart();
  intake_.adopt_views();
  intake_.set_routes(read_routes(plan));
  for (std::uint32_t source = 0; source < links_.size(); ++source) {
    send(source, subscription(source));
  }
}

wire::SubscribeT Session::subscription(std::uint32_t source) const {
  const std::optional<Version> tip = intake_.ledger.tip();
  wire::SubscribeT subscribe{.transport = transport_,
                             .max_chunk_bytes = intake_.staging.max_chunk_bytes(),
                             .have = tip && tip->epoch == epoch_ ? tip->step : kNoStep};
  for (const Route& route : intake_.routes.from(source)) {
    subscribe.requests.emplace_back(to_wire(route.window), route.source_slab);
  }
  return subscribe;
}

const StagingMemory::Inlet& Session::choose_inlet(const wire::PlanT& plan,
                                                  std::string& passed_over) const {
  passed_over = intake_.staging.left_out();
  for (const StagingMemory::Inlet& inlet : intake_.staging.inlets()) {
    const std::string name(inlet.transport->name());
    const auto lacking = std::ranges::find_if(
        plan.sources, [&](const auto& source) { return !lists(source->transports, name); });
    const auto failed = intake_.failed_transports.find({epoch_, name});
    if (lacking == plan.sources.end() && failed == intake_.failed_transports.end()) return inlet;
    if (!passed_over.empty()) passed_over += "; ";
    passed_over +=
        lacking == plan.sources.end()
            ? failed->second
            : fmt::format("trainer rank {} offers {}, and not {}", lacking - plan.sources.begin(),
                          fmt::join((*lacking)->transports, " and "), name);
  }
  fail<TransportError>("no transport works on both sides: {}; set transport to \"auto\" on both",
                       passed_over);
}

void Session::open_links(const wire::PlanT& plan) {
  StagingMemory& staging = intake_.staging;
  std::string passed_over;
  const StagingMemory::Inlet& inlet = choose_inlet(plan, passed_over);
  transport_ = inlet.transport->name();
  const bool gpu_to_gpu =
      inlet.gpu && std::ranges::all_of(plan.sources, [&](const auto& source) {
        return lists(source->gpu_transports, transport_) && source->process != process_id();
      });
  transport_note_ = inlet.transport->description();
  if (staging.on_gpu()) {
    transport_note_ += gpu_to_gpu ? ", GPU to GPU" : ", GPU data through pinned host memory";
  }
  if (!passed_over.empty()) transport_note_ += fmt::format(" ({})", passed_over);

  std::vector<Tier> tiers = {staging.on_gpu() ? Tier::kHost : Tier::kDevice};
  std::vector<const Region*> windows = {inlet.host.get()};
  if (gpu_to_gpu) {
    tiers.insert(tiers.begin(), Tier::kDevice);
    windows.insert(windows.begin(), inlet.gpu.get());
  }
  Sink::Host& host = *this;
  sink_.emplace(host, staging.slots(), plan.sources.size(), tiers, staging.on_gpu(),
                staging.max_chunk_bytes());

  for (std::uint32_t index = 0; index < plan.sources.size(); ++index) {
    FeedLink::Setup setup{net::Address::parse(plan.sources[index]->address), epoch_,
                          inlet.transport.get(), windows, subscription(index)};
    links_.emplace_back(
        intake_, std::move(setup),
        [this, index](const Message& message) { on_feed(index, message); },
        [this, index](const Failure& failure) { on_feed_end(index, failure); });
  }
}

void Session::on_feed(std::uint32_t stream, const Message& message) {
  if (!std::holds_alternative<wire::LinkedT>(message)) {
    sink_->receive(stream, message);
  } else if (++linked_ == links_.size()) {
    log(LogLevel::kInfo, "following the trainer over {}: {}", transport_, transport_note_);
    intake_.ledger.on_connected(transport_, transport_note_);
  }
  refresh();
}

void Session::on_feed_end(std::uint32_t stream, Failure failure) {
  failure.message = fmt::format("{} from trainer rank {}: {}", transport_, stream, failure.message);
  if (failure.kind == ErrorKind::kTransport && intake_.options.transport == "auto" &&
      transport_ != intake_.staging.inlets().back().transport->name()) {
    std::erase_if(intake_.failed_transports,
                  [this](const auto& entry) { return entry.first.first != epoch_; });
    intake_.failed_transports[{epoch_, transport_}] = failure.message;
    failure.kind = ErrorKind::kConnection;  // dialling again takes the next one
  }
  end(failure);
}

void Session::send(std::uint32_t stream, const Message& message) { links_[stream].send(message); }

StagedChunk Session::chunk_of(const Arrival& arrival) const {
  return intake_.table->chunk(arrival.stream, intake_.staging.address(arrival.home),
                              arrival.header());
}

void Session::check(const Arrival& arrival) {
  intake_.bytes_received += arrival.landed.bytes;
  const std::uint64_t seed =
      checksum_seed(epoch_, links_[arrival.stream].id(), arrival.notice.sequence, arrival.header());
  Intake& intake = intake_;
  intake.loop.offload(
      intake.checker,
      [&intake, table = intake.table, chunk = chunk_of(arrival), seed, landed = arrival.landed,
       home = arrival.home] {
        if (landed != home) {
          intake.backend.copy(intake.staging.address(home), intake.staging.address(landed),
                              landed.bytes);
        }
        return intake.backend.check(chunk, seed);
      },
      [this, &intake, arrival, alive = std::weak_ptr(alive_)](const CheckTotals& totals) {
        if (!alive.expired()) return on_checked(arrival, totals);
        intake.staging.slots().release(arrival.landed);
        if (arrival.home != arrival.landed) intake.staging.slots().release(arrival.home);
        intake.on_released();
      });
}

void Session::on_checked(const Arrival& arrival, const CheckTotals& totals) {
  if (sink_->is_outdated(arrival)) {
    sink_->on_checked(arrival, false);
    return refresh();
  }
  const std::size_t routes = intake_.routes.from(arrival.stream).size();
  const std::vector<std::uint32_t>& requests = arrival.notice.requests;
  const bool intact = totals.checksum == arrival.notice.checksum;
  const bool sound = totals.bad_entries == 0 &&
                     std::all_of(requests.begin(), requests.end(),
                                 [&](std::uint32_t request) { return request < routes; });
  sink_->on_checked(arrival, intact && sound);
  if (intact && sound) return refresh();
  const std::string problem =
      fmt::format("chunk {} {}, and was not installed", arrival.notice.sequence,
                  intact ? "is malformed" : "failed its checksum");
  log(LogLevel::kWarning, "{}; connecting again", problem);
  on_feed_end(arrival.stream, {ErrorKind::kConnection, problem});
}

void Session::deliver(std::vector<Arrival> arrivals, std::int64_t step) {
  Batch batch{.table = intake_.table};
  for (const Arrival& arrival : arrivals) {
    batch.chunks.push_back(chunk_of(arrival));
    batch.slots.push_back(arrival.home);
    const std::span<const Route> routes = intake_.routes.from(arrival.stream);
    for (const std::uint32_t request : arrival.notice.requests) {
      intake_.historian.note_written(routes[request]);
    }
  }
  if (step != kNoStep) {
    batch.version = Version{epoch_, step};
    batch.history = intake_.historian.snapshot();
    intake_.ledger.on_committed(step);
  }
  batch.serial = intake_.historian.end_batch();
  intake_.ledger.push(std::move(batch));
}

void Session::refresh() {
  if (epoch_ == 0) return;
  const Ledger::Demand demand = intake_.ledger.demand();
  if (demand.query != 0 && std::exchange(last_query_, demand.query) != demand.query) {
    control_->send(wire::QueryT{.id = demand.query});
  }
  if (sink_) {
    sink_->set_pace(demand.pace);
    intake_.ledger.on_passed(sink_->passed());
  }
  report_standing();
}

void Session::report_standing() {
  const wire::StandingT now = intake_.ledger.standing(sink_ && sink_->blocked(), intake_.installed);
  const auto fields = [](const wire::StandingT& each) {
    return std::tie(each.installable, each.live, each.full, each.needs_sync);
  };
  if (fields(now) == fields(reported_)) return;
  if (now.needs_sync && !reported_.needs_sync && intake_.installed) {
    log(LogLevel::kWarning,
        "replica '{}': the next version does not fit in staging; call sync(), or raise the budgets",
        intake_.options.replica);
  }
  reported_ = now;
  control_->send(now);
}

void Session::abandon() {
  if (!sink_) return;
  std::vector<std::vector<Slot>> exposed = sink_->abandon();
  for (std::size_t index = 0; index < links_.size(); ++index) {
    if (std::unique_ptr<Receiver> receiver = links_[index].take_receiver()) {
      intake_.drain(std::move(receiver), std::move(exposed[index]));
    }
  }
}

}  // namespace weightwire
