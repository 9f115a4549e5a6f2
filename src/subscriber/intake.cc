#include "subscriber/intake.h"

namespace weightwire {

void Intake::set_routes(Routes next) {
  if (table && next == routes) return;
  table.reset();
  const auto made = std::make_shared<const SinkTableMemory>(*shards, next, backend);
  if (made->bytes() > staging.table_allowance()) {
    fail<MemoryError>(
        "the tables for this trainer's layout take {}; give a device_budget of at least {}",
        format_size(made->bytes()), format_size(16 * made->bytes()));
  }
  ledger.set_table_bytes(made->bytes());
  routes = std::move(next);
  table = made;
  historian.set_plan(shards->layout(), routes);
}

void Intake::adopt_views() {
  const std::shared_ptr<Rebalance> adopted = std::exchange(rebalance, nullptr);
  const std::optional<Version> staged = ledger.newest_staged();
  release(ledger.drop_staged(adopted->contents));
  shards = adopted->shards;
  table.reset();
  adopted->done.set_value(staged);
}

void Intake::release(const Batches& spent) const {
  for (const Batch& batch : spent) {
    for (const Slot& slot : batch.slots) staging.slots().release(slot);
  }
}

void Intake::drain(std::unique_ptr<Receiver> receiver, std::vector<Slot> slots) {
  const auto entry = draining.insert(draining.end(), std::move(receiver));
  (*entry)->close([this, entry, slots = std::move(slots)] {
    for (const Slot& slot : slots) staging.slots().release(slot);
    draining.erase(entry);
    on_released();
  });
}

}  // namespace weightwire
