#pragma once

#include <cstdint>
#include <vector>

#include "delta/jobs.h"
#include "delta/pieces.h"

namespace weightwire {

/// Decides, on the host, where each record of one chunk comes from and goes.
class ChunkPlan {
 public:
  enum class Origin { kLog, kBaseline };

  /// `max_bytes` is at least kMinChunkBytes.
  ChunkPlan(Origin origin, std::uint32_t max_bytes) : origin_(origin), max_bytes_(max_bytes) {}

  /// Both return false if the chunk is full. Pieces are added in increasing order.
  bool add_from_log(const FeedPieces::Run& run, std::uint32_t piece, ManifestEntry entry);
  bool add_from_baseline(const FeedPieces::Run& run, std::uint32_t piece,
                         std::uint32_t piece_in_source);

  [[nodiscard]] Origin origin() const { return origin_; }
  [[nodiscard]] bool empty() const { return moves_.empty(); }
  [[nodiscard]] const ChunkHeader& header() const { return header_; }
  [[nodiscard]] const std::vector<Move>& moves() const { return moves_; }
  /// The requests that have a record here, in order.
  [[nodiscard]] const std::vector<std::uint32_t>& requests() const { return requests_; }

 private:
  bool add(const FeedPieces::Run& run, std::uint32_t piece, Form form, std::uint32_t count,
           std::uint32_t bytes, std::uint64_t from);

  Origin origin_;
  std::uint32_t max_bytes_;
  std::uint32_t end_ = 0;
  ChunkHeader header_;
  std::vector<Move> moves_;
  std::vector<std::uint32_t> requests_;
};

}  // namespace weightwire
