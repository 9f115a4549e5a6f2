#include "peer/options.h"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>

#include "delta/format.h"

namespace weightwire {

std::uint64_t random_id() {
  std::uint64_t id = 0;
  if (getrandom(&id, sizeof id, 0) != sizeof id) fail<Error>("the kernel gave no random bytes");
  return id | 1;
}

std::uint64_t process_id() {
  static const std::uint64_t id = random_id();
  return id + getpid();
}

std::uint32_t chunk_bytes_within(std::size_t room, MemoryKind kind) {
  const std::size_t best = kind == MemoryKind::kCuda ? 8 * kMiB : kMiB;
  return std::clamp<std::size_t>(room, kMinChunkBytes, best) / kChunkAlignment * kChunkAlignment;
}

std::size_t worth_allocating(std::size_t shard_bytes) { return 16 * shard_bytes + 4 * kMiB; }

}  // namespace weightwire
