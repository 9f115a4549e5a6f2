#pragma once

#include <cstring>

#include "delta/jobs.h"

namespace weightwire::cpu {

/// Writes a piece of the baseline as a whole record, without its padding.
inline void copy_from_baseline(const SourceSlab& slab, const Piece& piece, std::byte* to) {
  const View from = slab.at(slab.baseline, piece);
  const std::size_t row_bytes = std::size_t{piece.cols} * slab.element_bytes;
  if (from.row_stride == static_cast<std::int64_t>(row_bytes)) {
    std::memcpy(to, from.data, row_bytes * piece.rows);
    return;
  }
  for (std::uint32_t row = 0; row < piece.rows; ++row) {
    std::memcpy(to + row * row_bytes, from.at(row, 0), row_bytes);
  }
}

}  // namespace weightwire::cpu
