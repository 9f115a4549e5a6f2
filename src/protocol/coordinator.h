// The control plane, on trainer rank 0: who is there, who sends what, which steps are committed and
// how far each replica has come. A state machine, with no sockets, threads or clocks.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "layout/catalog.h"
#include "protocol/agreement.h"
#include "protocol/commits.h"
#include "protocol/messages.h"
#include "protocol/scale_exchange.h"

namespace weightwire {

using PeerId = std::uint64_t;

class Coordinator {
 public:
  /// Must not call back into the Coordinator. A peer that is sent a Refusal is forgotten.
  using Send = std::function<void(PeerId, const Message&)>;

  Coordinator(std::uint64_t epoch, std::uint32_t world_size, Send send);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  /// If this throws, the caller refuses the peer with that error, and calls on_gone().
  void receive(PeerId peer, const Message& message);
  void on_gone(PeerId peer, const std::string& reason);
  /// Rank 0 has been asked to publish `step`.
  void on_begun(std::int64_t step) { begun_ = step; }

 private:
  struct Engine {
    std::string replica;
    std::uint32_t rank = 0;
    std::uint64_t incarnation = 0;
    Layout layout;
    wire::StandingT standing = {};
    /// The open query, and the step that must be decided before it is answered.
    std::optional<std::pair<std::uint64_t, std::int64_t>> query = {};
  };
  struct Replica {
    std::uint32_t world_size = 0;
    std::size_t turn = 0;
    std::map<std::uint32_t, PeerId> ranks = {};
    wire::ReadyT ready = {};
  };

  void join(PeerId peer, const wire::JoinTrainerT& join);
  void join(PeerId peer, const wire::JoinEngineT& join);
  void build_catalog();
  [[nodiscard]] wire::PlanT plan_for(const Engine& engine, const Layout& layout) const;
  void send_plan(PeerId peer, const Engine& engine);
  void replan(PeerId peer, Engine& engine, const wire::RelayoutT& relayout);
  void send_descriptions();
  void send_settled_scales();
  void on_published(std::uint32_t rank, const wire::PublishedT& published);

  void answer_if_decided(PeerId peer, Engine& engine);
  [[nodiscard]] Agreement agreement_of(const Replica& replica) const;
  [[nodiscard]] wire::ProgressT progress_of(const std::string& name) const;
  void report(const std::string& name);
  void remove_engine(PeerId peer, const std::string& reason);
  void refuse_all(const Failure& failure);
  void send_to_trainers(const Message& message);

  std::uint64_t epoch_;
  Send send_;
  Commits commits_;
  ScaleExchange scales_;
  std::int64_t begun_ = kNoStep;

  std::map<PeerId, std::uint32_t> trainer_ranks_;
  std::vector<Layout> layouts_;
  std::vector<wire::SourceT> sources_;
  std::optional<Catalog> catalog_;
  /// Why this epoch cannot go on.
  std::optional<Failure> failure_;

  /// Peers that wait for a Description.
  std::set<PeerId> curious_;
  std::map<PeerId, Engine> engines_;
  std::map<std::string, Replica> replicas_;
  std::size_t replicas_seen_ = 0;
};

}  // namespace weightwire
