#include "protocol/coordinator.h"

#include <algorithm>

#include "base/log.h"

namespace weightwire {
namespace {

std::string name_of(const std::string& replica, std::uint32_t rank, std::uint32_t world_size) {
  if (world_size == 1) return fmt::format("replica '{}'", replica);
  return fmt::format("rank {} of replica '{}'", rank, replica);
}

}  // namespace

Coordinator::Coordinator(std::uint64_t epoch, std::uint32_t world_size, Send send)
    : epoch_(epoch),
      send_(std::move(send)),
      commits_(world_size,
               [this](const auto& ranks) { return catalog_.value().find_divergence(ranks); }),
      scales_(world_size),
      layouts_(world_size),
      sources_(world_size) {}

void Coordinator::receive(PeerId peer, const Message& message) {
  if (const auto trainer = trainer_ranks_.find(peer); trainer != trainer_ranks_.end()) {
    dispatch(
        message, [&](const wire::PublishedT& report) { on_published(trainer->second, report); },
        [&](const wire::ScalesT& needed) {
          scales_.on_needed(trainer->second, needed);
          send_settled_scales();
        });
  } else if (const auto engine = engines_.find(peer); engine != engines_.end()) {
    dispatch(
        message,
        [&](const wire::StandingT& standing) {
          engine->second.standing = standing;
          report(engine->second.replica);
        },
        [&](const wire::RelayoutT& relayout) { replan(peer, engine->second, relayout); },
        [&](const wire::QueryT& query) {
          engine->second.query = {query.id, begun_};
          answer_if_decided(peer, engine->second);
        });
  } else {
    if (failure_) throw_failure(*failure_);
    dispatch(
        message, [&](const wire::JoinTrainerT& request) { join(peer, request); },
        [&](const wire::JoinEngineT& request) { join(peer, request); },
        [&](const wire::DescribeT&) {
          curious_.insert(peer);
          send_descriptions();
        });
  }
}

void Coordinator::join(PeerId peer, const wire::JoinTrainerT& join) {
  if (join.world_size != sources_.size() || join.rank >= sources_.size()) {
    fail<UsageError>("trainer rank {} has world_size {}, and rank 0 has {}", join.rank,
                     join.world_size, sources_.size());
  }
  if (!join.source || join.source->address.empty()) reject(join);
  if (!sources_[join.rank].address.empty()) {
    fail<UsageError>("trainer rank {} has already joined; give each process its own rank",
                     join.rank);
  }
  layouts_[join.rank] = read_layout(join.tensors, join.slabs);
  scales_.on_joined(join.rank, layouts_[join.rank], join.shared_scales);
  sources_[join.rank] = *join.source;
  trainer_ranks_[peer] = join.rank;
  send_(peer, wire::WelcomeT{.epoch = epoch_});
  for (const auto& [name, replica] : replicas_) send_(peer, progress_of(name));
  if (trainer_ranks_.size() == sources_.size()) build_catalog();
}

void Coordinator::build_catalog() {
  try {
    catalog_.emplace(std::exchange(layouts_, {}));
  } catch (const LayoutError&) {
    refuse_all(current_failure());
    return;
  }
  for (const auto& [peer, rank] : trainer_ranks_) {
    send_(peer, wire::SharedT{.slabs = catalog_->shared_slabs(rank)});
  }
  send_settled_scales();
  send_descriptions();
  for (auto next = engines_.begin(); next != engines_.end();) {
    const auto& [peer, engine] = *next++;
    try {
      send_plan(peer, engine);
    } catch (const LayoutError& error) {
      send_(peer, refusal_for(current_failure()));
      remove_engine(peer, error.what());
    }
  }
}

void Coordinator::join(PeerId peer, const wire::JoinEngineT& join) {
  if (join.rank >= join.world_size || join.world_size > kMaxRanks ||
      join.replica.size() > kMaxNameBytes) {
    reject(join);
  }
  Engine engine{join.replica, join.rank, join.incarnation, read_layout(join.tensors, join.slabs)};
  if (const auto known = replicas_.find(join.replica); known != replicas_.end()) {
    const Replica& replica = known->second;
    if (replica.world_size != join.world_size) {
      fail<UsageError>("replica '{}' has world_size {} here, and {} on a rank that joined earlier",
                       join.replica, join.world_size, replica.world_size);
    }
    if (const auto taken = replica.ranks.find(join.rank); taken != replica.ranks.end()) {
      if (engines_.at(taken->second).incarnation != join.incarnation) {
        fail<ConnectionError>("{} is already connected; give each replica its own name",
                              name_of(join.replica, join.rank, join.world_size));
      }
      send_(taken->second, refusal_for({ErrorKind::kConnection, "it has connected again"}));
      remove_engine(taken->second, "it is connecting again");
    }
  }
  const auto [replica, is_new] =
      replicas_.try_emplace(join.replica, Replica{join.world_size, replicas_seen_});
  if (is_new) ++replicas_seen_;
  replica->second.ranks[join.rank] = peer;
  const Engine& joined = engines_.emplace(peer, std::move(engine)).first->second;
  send_(peer,
        wire::WelcomeT{.epoch = epoch_, .waiting = !catalog_, .committed = commits_.committed()});
  // Trainers hear of it first, so that a ticket counts every replica whose start() has returned.
  report(join.replica);
  if (catalog_) send_plan(peer, joined);
}

void Coordinator::send_descriptions() {
  if (!catalog_ || curious_.empty()) return;
  Message description = wire::DescriptionT{};
  std::vector<wire::Slab> none;
  write_layout({catalog_->tensors(), {}}, std::get<wire::DescriptionT>(description).tensors, none);
  for (const PeerId peer : std::exchange(curious_, {})) send_(peer, description);
}

void Coordinator::send_settled_scales() {
  auto replies = scales_.take_settled();
  for (const auto& [peer, rank] : trainer_ranks_) {
    if (auto reply = replies.extract(rank)) send_(peer, std::move(reply.mapped()));
  }
}

wire::PlanT Coordinator::plan_for(const Engine& engine, const Layout& layout) const {
  const Replica& replica = replicas_.at(engine.replica);
  const std::string who = name_of(engine.replica, engine.rank, replica.world_size);
  wire::PlanT plan;
  write_routes(catalog_->routes_to(layout, who, replica.turn + engine.rank), plan);
  for (const wire::SourceT& source : sources_) {
    plan.sources.push_back(std::make_unique<wire::SourceT>(source));
  }
  return plan;
}

void Coordinator::replan(PeerId peer, Engine& engine, const wire::RelayoutT& relayout) {
  if (!catalog_) reject(relayout);
  wire::PlanT plan;
  try {
    Layout layout = read_layout(relayout.tensors, relayout.slabs);
    plan = plan_for(engine, layout);
    engine.layout = std::move(layout);
  } catch (const LayoutError& error) {
    plan.problem = error.what();
  }
  send_(peer, std::move(plan));
}

void Coordinator::send_plan(PeerId peer, const Engine& engine) {
  send_(peer, plan_for(engine, engine.layout));
  const Replica& replica = replicas_.at(engine.replica);

  if (replica.ranks.size() != replica.world_size || replica.ranks.rbegin()->second != peer) return;
  std::vector<const Layout*> layouts;
  for (const auto& [rank, member] : replica.ranks) layouts.push_back(&engines_.at(member).layout);
  if (const std::vector<std::string> names = catalog_->undeclared_by(layouts); !names.empty()) {
    log(LogLevel::kWarning, "replica '{}' does not declare, and so will never get, {}",
        engine.replica, name_a_few(names));
  }
}

void Coordinator::on_published(std::uint32_t rank, const wire::PublishedT& published) {
  for (const wire::VerdictT& verdict : commits_.on_published(rank, published)) {
    send_to_trainers(verdict);
    for (auto& [peer, engine] : engines_) {
      if (verdict.problem.empty()) send_(peer, verdict);
    }
  }
  for (auto& [peer, engine] : engines_) answer_if_decided(peer, engine);
}

void Coordinator::answer_if_decided(PeerId peer, Engine& engine) {
  if (!engine.query || commits_.decided() < engine.query->second) return;
  if (commits_.committed() == kNoStep) return;
  send_(peer, wire::AnswerT{.id = engine.query->first, .step = commits_.committed()});
  engine.query.reset();
}

Agreement Coordinator::agreement_of(const Replica& replica) const {
  if (replica.ranks.size() != replica.world_size) return {};
  std::vector<const wire::StandingT*> standings;
  standings.reserve(replica.ranks.size());
  for (const auto& [rank, peer] : replica.ranks) standings.push_back(&engines_.at(peer).standing);
  return Agreement::of(standings);
}

wire::ProgressT Coordinator::progress_of(const std::string& name) const {
  const Replica& replica = replicas_.at(name);
  const Agreement agreement = agreement_of(replica);
  wire::ProgressT progress{.replica = name,
                           .staged = std::max(agreement.installable, agreement.live),
                           .live = agreement.live};
  if (replica.ranks.size() != replica.world_size) {
    progress.error = fmt::format("only {} of its {} ranks are connected", replica.ranks.size(),
                                 replica.world_size);
  } else if (agreement.needs_sync) {
    progress.error =
        "its next version does not fit in staging; call sync() there, or raise its budgets";
  }
  return progress;
}

void Coordinator::report(const std::string& name) {
  // The ranks hear first, so that ready() is seldom behind a ticket.
  Replica& replica = replicas_.at(name);
  const Agreement agreement = agreement_of(replica);
  const wire::ReadyT ready{.step = agreement.ready(), .needs_sync = agreement.needs_sync};
  if (replica.world_size > 1 &&
      (ready.step != replica.ready.step || ready.needs_sync != replica.ready.needs_sync)) {
    replica.ready = ready;
    for (const auto& [rank, peer] : replica.ranks) send_(peer, ready);
  }
  send_to_trainers(progress_of(name));
}

void Coordinator::on_gone(PeerId peer, const std::string& reason) {
  curious_.erase(peer);
  if (engines_.contains(peer)) remove_engine(peer, reason);
  const auto trainer = trainer_ranks_.extract(peer);
  if (!trainer) return;
  refuse_all(
      {ErrorKind::kConnection, fmt::format("trainer rank {} is gone ({}); start all ranks again",
                                           trainer.mapped(), reason)});
}

void Coordinator::remove_engine(PeerId peer, const std::string& reason) {
  const Engine engine = std::move(engines_.extract(peer).mapped());
  log(LogLevel::kInfo, "rank {} of replica '{}' left: {}", engine.rank, engine.replica, reason);
  Replica& replica = replicas_.at(engine.replica);
  replica.ranks.erase(engine.rank);
  if (!replica.ranks.empty()) return report(engine.replica);
  replicas_.erase(engine.replica);
  send_to_trainers(wire::ProgressT{.replica = engine.replica, .gone = true, .error = reason});
}

void Coordinator::refuse_all(const Failure& failure) {
  failure_ = failure;
  send_to_trainers(refusal_for(failure));
  for (const auto& [peer, engine] : engines_) send_(peer, refusal_for(failure));
  for (const PeerId peer : std::exchange(curious_, {})) send_(peer, refusal_for(failure));
  trainer_ranks_.clear();
  engines_.clear();
  replicas_.clear();
}

void Coordinator::send_to_trainers(const Message& message) {
  for (const auto& [peer, rank] : trainer_ranks_) send_(peer, message);
}

}  // namespace weightwire
