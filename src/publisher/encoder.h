// A trainer rank's memory, and the device work on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "delta/chunk_plan.h"
#include "delta/pieces.h"
#include "device/backend.h"
#include "device/tables.h"
#include "protocol/delta_log.h"
#include "weightwire/publisher.h"

namespace weightwire {

class Encoder {
 public:
  static constexpr std::uint32_t kSendSlots = 16;

  /// Allocates everything. Throws MemoryError, with the bytes needed, if the budget is too small.
  Encoder(const Shards& shards, Backend& backend, std::optional<std::size_t> budget);

  [[nodiscard]] const SourcePieces& pieces() const { return pieces_; }
  [[nodiscard]] DeltaLog make_log() const;
  [[nodiscard]] PublisherStats memory_stats() const;

  /// On the caller's thread: enqueues a pass.
  void diff(const LogWindow& window, Stream stream);
  /// Waits for that pass, and copies its manifest to the host.
  DiffTotals collect(std::span<ManifestEntry> manifest);
  /// Names the element that `totals` found, such as "'w' at [3, 7]".
  [[nodiscard]] std::string describe_nonfinite(const DiffTotals& totals) const;

  [[nodiscard]] std::uint32_t slot_bytes() const { return sizes_.slot; }
  /// All send slots. Those of kind kCuda exist only for GPU weights.
  [[nodiscard]] std::span<std::byte> slots(MemoryKind kind) const;
  /// Packs a chunk into a slot of that kind, and returns its checksum.
  std::uint64_t pack(const ChunkPlan& plan, std::uint32_t slot, MemoryKind kind,
                     std::uint64_t seed);

 private:
  struct Sizes {
    std::size_t manifest = 0;
    std::size_t max_deltas = 0;
    std::uint32_t slot = 0;
    std::size_t ring = 0;
    /// All that is on the weights' device, beside the baseline.
    std::size_t device = 0;
  };
  [[nodiscard]] Sizes divide(std::size_t budget) const;
  [[nodiscard]] bool on_gpu() const { return backend_.memory_kind() == MemoryKind::kCuda; }

  const Shards& shards_;
  Backend& backend_;
  SourcePieces pieces_;
  Sizes sizes_;
  Buffer baseline_;
  std::optional<SourceTableMemory> table_;
  Buffer scratch_;
  Buffer totals_;
  Buffer manifest_;
  Buffer ring_;
  Buffer device_slots_;
  Buffer host_slots_;
  Buffer host_manifests_;
  Buffer slots_pin_;
  Buffer manifests_pin_;
};

}  // namespace weightwire
