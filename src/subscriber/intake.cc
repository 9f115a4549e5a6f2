#include "subscriber/intake.h"

namespace weightwire {

BatchMaker::BatchMaker(const Layout& layout) : layout_(layout) {
  auto names = std::make_shared<std::vector<std::string>>();
  for (const LogicalTensor& tensor : layout.tensors) names->push_back(tensor.name);
  history_ = {names, std::vector<std::uint64_t>(names->size())};
  for (std::uint32_t index = 0; index < layout.slabs.size(); ++index) {
    const Slab& slab = layout.slabs[index];
    if (slab.storage != index) tied_tensors_.emplace(slab.storage, slab.tensor);
  }
}

void BatchMaker::note_written(const Route& route) {
  for (const std::uint32_t slab : route.targets) {
    history_.written_by[layout_.slabs[slab].tensor] = serial_;
    const auto [first, last] = tied_tensors_.equal_range(slab);
    for (auto tied = first; tied != last; ++tied) history_.written_by[tied->second] = serial_;
  }
}

void BatchMaker::seal(Batch& batch) {
  batch.serial = serial_++;
  if (batch.version) batch.history = std::make_shared<const Update::History>(history_);
}

std::shared_ptr<const SinkTableMemory> Intake::table_for(const std::vector<Route>& routes) {
  if (last_table && routes == last_routes) return last_table;
  last_table.reset();
  const auto table = std::make_shared<const SinkTableMemory>(shards, routes, backend);
  if (table->bytes() > staging.table_allowance()) {
    fail<MemoryError>(
        "the tables for this trainer's layout take {}; give a device_budget of at least {}",
        format_size(table->bytes()), format_size(16 * table->bytes()));
  }
  ledger.set_table_bytes(table->bytes());
  last_routes = routes;
  return last_table = table;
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
