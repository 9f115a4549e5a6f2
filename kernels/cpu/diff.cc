#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/record_writer.h"
#include "cpu/strip.h"

namespace weightwire::cpu {
namespace {

constexpr std::uint32_t kPiecesPerTask = 256;

struct ThreadState {
  StripScratch scratch;
  /// This thread's share of the totals; `cursor` is its place in the log.
  DiffTotals totals;
  std::uint64_t reserved_end = 0;
};

// The strip that holds a piece. One that a slab's border cuts is alone in its strip.
Strip strip_of(const SourceTable& table, std::uint32_t piece) {
  const SourceSlab& slab = table.slabs[table.slab_of_piece[piece]];
  const Area& area = slab.area;
  const std::int64_t tile_cols = std::int64_t{1} << area.grid.col_shift;
  const auto across = static_cast<std::uint32_t>(area.across());
  const std::uint32_t first_whole = area.rect.col % tile_cols == 0 ? 0 : 1;
  const std::uint32_t end_whole = across - (area.rect.col_end() % tile_cols == 0 ? 0 : 1);
  const std::uint32_t col = (piece - slab.first_piece) % across;
  std::uint32_t count = 1;
  if (col >= first_whole && col < end_whole) {
    const std::uint32_t most = std::min(kMaxStripPieces, kMaxStripWidth >> area.grid.col_shift);
    const std::uint32_t into = (col - first_whole) % most;
    count = std::min(most, end_whole - (col - into));
    piece -= into;
  }
  const Piece first = area.piece(piece - slab.first_piece);
  return {&slab, piece, count, first, slab.at(slab.weights, first), slab.at(slab.baseline, first)};
}

class DiffTask {
 public:
  DiffTask(const DiffJob& job, std::atomic<std::uint64_t>& cursor, ThreadState& state)
      : job_(job), cursor_(cursor), state_(state) {}

  // Takes the strips that start in [first, end).
  void run(std::uint32_t first, std::uint32_t end) {
    Strip strip = strip_of(job_.table, first);
    for (std::uint32_t at = first; at < end;) {
      at = strip.first_piece + strip.pieces;
      const Strip next = at < job_.table.pieces() ? strip_of(job_.table, at) : strip;
      if (strip.first_piece >= first) diff_strip(strip, next);
      strip = next;
    }
  }

 private:
  void diff_strip(const Strip& strip, const Strip& next) {
    const bool nonfinite = compare_strip(strip, next, state_.scratch);
    Piece piece = strip.first;
    for (std::uint32_t i = 0; i < strip.pieces; ++i, piece.col += piece.cols) {
      const std::uint32_t number = strip.first_piece + i;
      job_.manifest[number] = encode(*strip.slab, piece, state_.scratch.changes[i]);
      if (nonfinite) find_nonfinite(*strip.slab, piece, number);
    }
  }

  ManifestEntry encode(const SourceSlab& slab, const Piece& piece, const Changes& changes) {
    const std::uint32_t count = changes.count;
    if (count == 0) return {};
    state_.totals.changed_elements += count;
    const Record record = Record::best(count, piece, slab.element_bytes);
    const std::optional<std::uint64_t> offset = reserve(align_up(record.bytes(), kLogAlignment));
    if (!offset) {
      ++state_.totals.overflowed_pieces;
      return ManifestEntry::overflow();
    }
    write_record(slab, piece, changes, record, job_.log + *offset);
    return {record, *offset};
  }

  // Threads take the window in batches, so that they seldom meet at its cursor.
  std::optional<std::uint64_t> reserve(std::uint32_t bytes) {
    constexpr std::uint64_t kRecordsPerBatch = 16;
    unsigned long long& mine = state_.totals.cursor;
    if (mine + bytes > state_.reserved_end) {
      if (cursor_.load(std::memory_order_relaxed) >= job_.window.bytes) return std::nullopt;
      mine = cursor_.fetch_add(bytes * kRecordsPerBatch, std::memory_order_relaxed);
      state_.reserved_end =
          std::min<std::uint64_t>(mine + bytes * kRecordsPerBatch, job_.window.bytes);
      if (mine + bytes > state_.reserved_end) return std::nullopt;
    }
    return job_.window.offset_of(std::exchange(mine, mine + bytes));
  }

  void find_nonfinite(const SourceSlab& slab, const Piece& piece, std::uint32_t number) {
    unsigned long long& first = state_.totals.nonfinite;
    const View baseline = slab.at(slab.baseline, piece);
    for (std::uint32_t position = 0; position < piece.span(); ++position) {
      const std::uint64_t key = DiffTotals::nonfinite_key(number, position);
      if (key < first) return;
      if (!piece.holds(position)) continue;
      std::uint64_t bits = 0;
      std::memcpy(&bits, baseline.at(piece.row_of(position), piece.col_of(position)),
                  slab.element_bytes);
      if (slab.nonfinite.matches(bits)) first = key;
    }
  }

  const DiffJob& job_;
  std::atomic<std::uint64_t>& cursor_;
  ThreadState& state_;
};

}  // namespace

std::size_t diff_scratch_bytes() { return sizeof(ThreadState); }

void diff(const DiffJob& job, ThreadPool& pool) {
  const std::span states(reinterpret_cast<ThreadState*>(job.scratch), pool.size());
  for (ThreadState& state : states) {
    state.totals = {};
    state.reserved_end = 0;
  }
  std::atomic<std::uint64_t> cursor = 0;
  const std::uint32_t pieces = job.table.pieces();
  pool.for_each((pieces + kPiecesPerTask - 1) / kPiecesPerTask, [&](std::size_t task, int thread) {
    const std::uint32_t first = task * kPiecesPerTask;
    DiffTask(job, cursor, states[thread]).run(first, std::min(first + kPiecesPerTask, pieces));
  });
  DiffTotals totals{.cursor = cursor};
  for (const ThreadState& state : states) {
    totals.changed_elements += state.totals.changed_elements;
    totals.overflowed_pieces += state.totals.overflowed_pieces;
    totals.nonfinite = std::max(totals.nonfinite, state.totals.nonfinite);
  }
  *job.totals = totals;
}

}  // namespace weightwire::cpu
