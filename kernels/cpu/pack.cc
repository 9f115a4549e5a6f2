#include <cstring>

#include "cpu/kernels.h"
#include "cpu/record_writer.h"

namespace weightwire::cpu {

void pack(const PackJob& job) {
  auto* entries = reinterpret_cast<ChunkEntry*>(job.chunk + job.header.record_bytes);
  for (std::uint32_t i = 0; i < job.header.entries; ++i) {
    const Move& move = job.moves[i];
    std::byte* to = job.chunk + move.entry.offset();
    if (job.log != nullptr) {
      std::memcpy(to, job.log + move.from, move.bytes);
    } else {
      const SourceSlab& slab = job.table.slabs[job.table.slab_of_piece[move.from]];
      copy_from_baseline(slab, slab.area.piece(move.from - slab.first_piece), to);
    }
    if (move.padding != 0) std::memset(to + move.bytes, 0, move.padding);
    entries[i] = move.entry;
  }
}

}  // namespace weightwire::cpu
