// A CPU reads long rows much faster than tiles, so the diff compares a strip of neighbouring
// pieces row by row, and encodes them afterwards, from the cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "delta/jobs.h"

namespace weightwire::cpu {

constexpr std::uint32_t kMaxStripPieces = 32;

/// Pieces of one shape, side by side, at most kTileElements wide together.
struct Strip {
  const SourceSlab* slab = nullptr;
  std::uint32_t first_piece = 0;
  std::uint32_t pieces = 0;
  Piece first;
  View weights;
  View baseline;
};

/// One bit for each position of a piece.
using Bitmap = std::array<std::uint64_t, kTileElements / 64>;

struct StripScratch {
  std::array<Bitmap, kMaxStripPieces> changed;
  /// A row of a strided view, gathered and cast.
  std::array<std::byte, kMaxRecordBytes> row;
};

/// Fills `scratch.changed`, updates the baseline, and starts fetching `next`. Returns whether an
/// element is non-finite.
bool compare_strip(const Strip& strip, const Strip& next, StripScratch& scratch);

/// Counts the bits that compare_strip() set for a piece.
std::uint32_t count_changes(const Piece& piece, const Bitmap& changed);

/// Writes a sparse record, with its padding, taking values from `baseline`.
void encode_sparse(const Piece& piece, const Bitmap& changed, const Record& record,
                   const View& baseline, std::byte* to);

}  // namespace weightwire::cpu
