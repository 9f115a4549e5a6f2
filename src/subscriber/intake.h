// What an engine rank keeps from one connection to the next. On the loop thread.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/threads.h"
#include "subscriber/ledger.h"
#include "subscriber/staging_memory.h"

namespace weightwire {

/// Turns checked chunks into batches, and remembers which tensors each one writes.
class BatchMaker {
 public:
  explicit BatchMaker(const Layout& layout);

  void note_written(const Route& route);
  /// Numbers the batch, and gives it its history if it has a version.
  void seal(Batch& batch);

 private:
  const Layout& layout_;
  /// The tensors that share each tied slab.
  std::multimap<std::uint32_t, std::uint32_t> tied_tensors_;
  Update::History history_;
  std::uint64_t serial_ = 1;
};

/// What a Session borrows. All of it outlives the session.
struct Intake {
  net::EventLoop& loop;
  Worker& checker;
  Backend& backend;
  const Shards& shards;
  const SubscriberOptions& options;
  StagingMemory& staging;
  Ledger& ledger;
  std::atomic<std::uint64_t>& bytes_received;
  std::uint64_t incarnation;
  /// Tells the current session of slots that an earlier one has let go.
  net::Callback on_released;

  BatchMaker batches{shards.layout()};
  /// The step whose install last ended on the device.
  std::optional<Version> installed = {};
  /// Why "auto" passes over a transport, by epoch and name.
  std::map<std::pair<std::uint64_t, std::string>, std::string> failed_transports = {};
  /// Closed receivers whose senders might still write.
  std::list<std::unique_ptr<Receiver>> draining = {};

  std::vector<Route> last_routes = {};
  std::shared_ptr<const SinkTableMemory> last_table = {};

  /// The same table again for the same routes: on a GPU, freeing one would wait for the engine.
  std::shared_ptr<const SinkTableMemory> table_for(const std::vector<Route>& routes);
  void release(const Batches& spent) const;
  /// Closes `receiver`, and releases `slots` once nothing can write to them.
  void drain(std::unique_ptr<Receiver> receiver, std::vector<Slot> slots);
};

}  // namespace weightwire
