#include "delta/chunk_plan.h"

namespace weightwire {

bool ChunkPlan::add_from_log(const FeedPieces::Run& run, std::uint32_t piece, ManifestEntry entry) {
  return add(run, piece, entry.form(), entry.count(), entry.bytes(), entry.log_offset());
}

bool ChunkPlan::add_from_baseline(const FeedPieces::Run& run, std::uint32_t piece,
                                  std::uint32_t piece_in_source) {
  const SourceSlab& slab = *run.slab;
  const Record whole = Record::of(
      Form::kWhole, 0, slab.area.piece(piece_in_source - slab.first_piece), slab.element_bytes);
  return add(run, piece, whole.form, whole.count, whole.used_bytes, piece_in_source);
}

bool ChunkPlan::add(const FeedPieces::Run& run, std::uint32_t piece, Form form, std::uint32_t count,
                    std::uint32_t bytes, std::uint64_t from) {
  if (empty()) header_.first_piece = piece;
  const std::uint32_t offset = align_up(end_, record_alignment(form, run.slab->element_bytes));
  const ChunkHeader grown{header_.first_piece, header_.entries + 1, align_up(offset + bytes, 8)};
  if (grown.bytes() > max_bytes_ || grown.entries > kMaxChunkEntries ||
      piece - grown.first_piece >= kMaxChunkPieceSpan) {
    return false;
  }
  if (!empty()) moves_.back().padding = offset - end_;
  header_ = grown;
  end_ = offset + bytes;
  moves_.push_back({ChunkEntry(piece - grown.first_piece, form, count, offset), from, bytes,
                    grown.record_bytes - end_});
  if (requests_.empty() || requests_.back() != run.request) requests_.push_back(run.request);
  return true;
}

}  // namespace weightwire
