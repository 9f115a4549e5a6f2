// What an engine rank keeps from one connection to the next. On the loop thread.
#pragma once

#include <atomic>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/threads.h"
#include "subscriber/ledger.h"
#include "subscriber/staging_memory.h"

namespace weightwire {

/// A call of rebalance() that waits for the trainer's word.
struct Rebalance {
  std::shared_ptr<const Shards> shards;
  Contents contents = Contents::kLive;
  /// Gets the newest version that was staged for the old views, or a LayoutError.
  std::promise<std::optional<Version>> done = {};
};

/// What a Session borrows. All of it outlives the session.
struct Intake {
  net::EventLoop& loop;
  Worker& checker;
  Backend& backend;
  std::shared_ptr<const Shards> shards;
  const SubscriberOptions& options;
  StagingMemory& staging;
  Ledger& ledger;
  std::atomic<std::uint64_t>& bytes_received;
  std::uint64_t incarnation;
  /// Tells the current session of slots that an earlier one has let go.
  net::Callback on_released;

  Historian historian = {};
  std::shared_ptr<Rebalance> rebalance = {};
  /// The step whose install last ended on the device.
  std::optional<Version> installed = {};
  /// Why "auto" passes over a transport, by epoch and name.
  std::map<std::pair<std::uint64_t, std::string>, std::string> failed_transports = {};
  /// Closed receivers whose senders might still write.
  std::list<std::unique_ptr<Receiver>> draining = {};

  /// The plan in force.
  Routes routes = {};
  std::shared_ptr<const SinkTableMemory> table = {};

  /// Keeps the table if the routes are the same: on a GPU, freeing one would wait for the engine.
  void set_routes(Routes next);
  /// Takes the views that `rebalance` has, and drops what was staged for the old ones.
  void adopt_views();
  void release(const Batches& spent) const;
  /// Closes `receiver`, and releases `slots` once nothing can write to them.
  void drain(std::unique_ptr<Receiver> receiver, std::vector<Slot> slots);
};

}  // namespace weightwire
