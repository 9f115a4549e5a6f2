// One block for each piece: all loads first, then one scan, one atomic on the log, and the stores.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "delta/cast.h"

namespace weightwire::cuda {
namespace {

// After the compare, thread t owns word t of the bitmap.
constexpr std::uint32_t kThreads = kBitmapWords;
constexpr std::uint32_t kWarps = kThreads / kWarp;
constexpr std::uint32_t kOctetsPerThread = kTileElements / 8 / kThreads;
constexpr std::uint32_t kLoadsAtOnce = 4;
constexpr std::uint64_t kNoRoom = ~std::uint64_t{0};

// Eight neighbouring elements, in words, so that they stay packed in registers.
template <class Bits>
struct alignas(sizeof(Bits) == 1 ? 8 : 16) Octet {
  static constexpr int kWords = 2 * sizeof(Bits);
  static constexpr int kPerWord = sizeof(Bits) < 4 ? 4 / sizeof(Bits) : 1;
  std::uint32_t words[kWords];

  __device__ __forceinline__ Bits operator[](int i) const {
    return static_cast<Bits>(words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Bits)));
  }
};

template <class Caster>
__device__ __forceinline__ Octet<typename Caster::To> cast_octet(
    const Octet<typename Caster::From>& stored) {
  if constexpr (kIsCopy<Caster>) {
    return stored;
  } else {
    Octet<typename Caster::To> served;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      served.words[i] = Caster::apply(stored[2 * i]) |
                        static_cast<std::uint32_t>(Caster::apply(stored[2 * i + 1])) << 16;
    }
    return served;
  }
}

template <class Bits>
struct Shared {
  /// The piece as it is now, by position.
  alignas(16) Bits values[kTileElements];
  std::uint32_t changed[kBitmapWords];
  /// Changes in the words before each one.
  std::uint32_t before[kBitmapWords];
  std::uint32_t high_bits[kBitmapWords + 1];
  std::uint32_t warp_changes[kWarps];
  std::uint64_t log_offset;
};

struct Views {
  Piece piece;
  View weights;
  View baseline;
  NonFiniteTest nonfinite;
};

template <class Bits>
__device__ __forceinline__ bool holds_octets(const View& view) {
  return view.col_stride == sizeof(Bits) && is_aligned(view.data, alignof(Octet<Bits>)) &&
         view.row_stride % static_cast<std::int64_t>(alignof(Octet<Bits>)) == 0;
}

// Both compares fill `values` and `changed` and update the baseline. They return whether this
// thread saw a non-finite value. Positions outside the piece count as zeros on both sides.
template <class Caster>
__device__ __forceinline__ bool compare_octets(const Views& views,
                                               Shared<typename Caster::To>& shared) {
  using From = typename Caster::From;
  using To = typename Caster::To;
  const Piece& piece = views.piece;
  Octet<From> stored[kOctetsPerThread] = {};
  Octet<To> was[kOctetsPerThread] = {};
  const auto place = [&](const View& view, std::uint32_t position, std::uint32_t size) {
    return view.data + piece.row_of(position) * view.row_stride + piece.col_of(position) * size;
  };
#pragma unroll
  for (std::uint32_t k = 0; k < kOctetsPerThread; ++k) {
    const std::uint32_t position = (k * kThreads + threadIdx.x) * 8;
    if (!piece.holds(position)) continue;
    stored[k] = *reinterpret_cast<const Octet<From>*>(place(views.weights, position, sizeof(From)));
    was[k] = *reinterpret_cast<const Octet<To>*>(place(views.baseline, position, sizeof(To)));
  }
  bool nonfinite = false;
#pragma unroll
  for (std::uint32_t k = 0; k < kOctetsPerThread; ++k) {
    const std::uint32_t octet = k * kThreads + threadIdx.x;
    const Octet<To> now = cast_octet<Caster>(stored[k]);
    std::uint32_t differ = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      differ |= static_cast<std::uint32_t>(now[i] != was[k][i]) << i;
      nonfinite |= views.nonfinite.matches(now[i]);
    }
    reinterpret_cast<std::uint8_t*>(shared.changed)[octet] = static_cast<std::uint8_t>(differ);
    reinterpret_cast<Octet<To>*>(shared.values)[octet] = now;
    // Lanes that share a 32-byte sector all write, or memory would have to read it again.
#pragma unroll
    for (std::uint32_t lanes = 1; lanes * sizeof(now) < 32; lanes *= 2) {
      differ |= __shfl_xor_sync(kAllLanes, differ, lanes);
    }
    if (differ != 0 && piece.holds(octet * 8)) {
      *reinterpret_cast<Octet<To>*>(place(views.baseline, octet * 8, sizeof(To))) = now;
    }
  }
  return nonfinite;
}

template <class Caster>
__device__ __forceinline__ bool compare_elements(const Views& views,
                                                 Shared<typename Caster::To>& shared) {
  using To = typename Caster::To;
  const Piece& piece = views.piece;
  bool nonfinite = false;
  shared.changed[threadIdx.x] = 0;
  __syncthreads();
  for (std::uint32_t first = threadIdx.x; first - threadIdx.x < piece.span();
       first += kLoadsAtOnce * kThreads) {
    const auto place = [&](const View& view, std::uint32_t position) {
      return view.at(piece.row_of(position), piece.col_of(position));
    };
    typename Caster::From stored[kLoadsAtOnce] = {};
    To was[kLoadsAtOnce] = {};
#pragma unroll
    for (std::uint32_t k = 0, position = first; k < kLoadsAtOnce; ++k, position += kThreads) {
      if (!piece.holds(position)) continue;
      stored[k] = load<typename Caster::From>(place(views.weights, position));
      was[k] = *reinterpret_cast<const To*>(place(views.baseline, position));
    }
#pragma unroll
    for (std::uint32_t k = 0, position = first; k < kLoadsAtOnce; ++k, position += kThreads) {
      const To now = Caster::apply(stored[k]);
      if (now != was[k]) *reinterpret_cast<To*>(place(views.baseline, position)) = now;
      shared.values[position] = now;
      nonfinite |= views.nonfinite.matches(now);
      const std::uint32_t word = __ballot_sync(kAllLanes, now != was[k]);
      if (position % kWarp == 0) shared.changed[position / kWarp] = word;
    }
  }
  return nonfinite;
}

template <class Bits>
__device__ void report_nonfinite(const Views& views, const Shared<Bits>& shared,
                                 std::uint32_t number, DiffTotals* totals) {
  for (std::uint32_t position = threadIdx.x; position < views.piece.span(); position += kThreads) {
    if (views.piece.holds(position) && views.nonfinite.matches(shared.values[position])) {
      atomicMax(&totals->nonfinite, DiffTotals::nonfinite_key(number, position));
      return;
    }
  }
}

// Fills `before`, and returns the piece's changes.
template <class Bits>
__device__ __forceinline__ std::uint32_t count_changes(Shared<Bits>& shared) {
  const std::uint32_t lane = threadIdx.x % kWarp;
  const std::uint32_t warp = threadIdx.x / kWarp;
  const std::uint32_t mine = __popc(shared.changed[threadIdx.x]);
  std::uint32_t up_to_mine = mine;
#pragma unroll
  for (std::uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const std::uint32_t below = __shfl_up_sync(kAllLanes, up_to_mine, distance);
    if (lane >= distance) up_to_mine += below;
  }
  if (lane == kWarp - 1) shared.warp_changes[warp] = up_to_mine;
  __syncthreads();
  std::uint32_t before = up_to_mine - mine;
  std::uint32_t total = 0;
#pragma unroll
  for (std::uint32_t other = 0; other < kWarps; ++other) {
    if (other < warp) before += shared.warp_changes[other];
    total += shared.warp_changes[other];
  }
  shared.before[threadIdx.x] = before;
  return total;
}

// For one thread. Returns the record's offset in the log, or kNoRoom.
__device__ __forceinline__ std::uint64_t reserve(const DiffJob& job, std::uint32_t number,
                                                 std::uint32_t changes, const Record& record) {
  const std::uint32_t bytes = align_up(record.bytes(), kLogAlignment);
  const std::uint64_t cursor = atomicAdd(&job.totals->cursor, bytes);
  atomicAdd(&job.totals->changed_elements, changes);
  if (cursor + bytes > job.window.bytes) {
    atomicAdd(&job.totals->overflowed_pieces, 1);
    job.manifest[number] = ManifestEntry::overflow();
    return kNoRoom;
  }
  const std::uint64_t offset = job.window.offset_of(cursor);
  job.manifest[number] = ManifestEntry(record, offset);
  return offset;
}

__device__ __forceinline__ void zero_bytes(std::byte* record, std::uint32_t from,
                                           std::uint32_t to) {
  if (from + threadIdx.x < to) record[from + threadIdx.x] = std::byte{0};
}

template <class Bits>
__device__ __forceinline__ void write_positions(Shared<Bits>& shared, const Record& record,
                                                std::byte* to) {
  std::uint32_t nth = shared.before[threadIdx.x];
  for (std::uint32_t word = shared.changed[threadIdx.x]; word != 0; word &= word - 1, ++nth) {
    const std::uint32_t position = threadIdx.x * 32 + lowest_bit(word);
    reinterpret_cast<Bits*>(to)[nth] = shared.values[position];
    to[record.index_at + nth] = static_cast<std::byte>(position & 0xff);
    const std::uint32_t bit = nth + position / 256;
    atomicOr(&shared.high_bits[bit / 32], 1U << (bit % 32));
  }
  __syncthreads();
  // The bits that were never set are the padding.
  for (std::uint32_t i = threadIdx.x; record.high_bits_at() + i < record.bytes(); i += kThreads) {
    to[record.high_bits_at() + i] = reinterpret_cast<const std::byte*>(shared.high_bits)[i];
  }
}

template <class Bits>
__device__ __forceinline__ void write_bitmap(const Shared<Bits>& shared, const Record& record,
                                             std::byte* to) {
  const std::uint32_t lane = threadIdx.x % kWarp;
  const std::uint32_t words = (record.used_bytes - record.index_at) / 4;
  for (std::uint32_t i = threadIdx.x / kWarp; i < words; i += kWarps) {
    const std::uint32_t word = shared.changed[i];
    if ((word >> lane & 1) == 0) continue;
    reinterpret_cast<Bits*>(to)[shared.before[i] + rank_in(word, lane)] =
        shared.values[i * 32 + lane];
  }
  zero_bytes(to, record.count * sizeof(Bits), record.index_at);
  if (threadIdx.x < words) {
    reinterpret_cast<std::uint32_t*>(to + record.index_at)[threadIdx.x] =
        shared.changed[threadIdx.x];
  }
}

template <class Bits>
__device__ __forceinline__ void write_whole(const Shared<Bits>& shared, const Piece& piece,
                                            const Record& record, std::byte* to) {
  if (piece.gapless() && record.used_bytes % sizeof(uint4) == 0) {
    for (std::uint32_t i = threadIdx.x; i < record.used_bytes / sizeof(uint4); i += kThreads) {
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(shared.values)[i];
    }
    return;
  }
  for (std::uint32_t position = threadIdx.x; position < piece.span(); position += kThreads) {
    if (!piece.holds(position)) continue;
    reinterpret_cast<Bits*>(to)[piece.row_of(position) * piece.cols + piece.col_of(position)] =
        shared.values[position];
  }
  zero_bytes(to, record.used_bytes, record.bytes());
}

template <class Caster>
__global__ void __launch_bounds__(kThreads) diff_pieces(const DiffJob job, std::uint32_t first) {
  using From = typename Caster::From;
  using To = typename Caster::To;
  __shared__ Shared<To> shared;

  const std::uint32_t number = first + blockIdx.x;
  const SourceSlab& slab = job.table.slabs[job.table.slab_of_piece[number]];
  const Piece piece = slab.area.piece(number - slab.first_piece);
  const Views views{piece, slab.at(slab.weights, piece), slab.at(slab.baseline, piece),
                    slab.nonfinite};

  shared.high_bits[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.high_bits[kThreads] = 0;
  bool nonfinite = false;
  if constexpr (sizeof(From) <= 4) {
    const bool in_octets = piece.cols % 8 == 0 && holds_octets<From>(views.weights) &&
                           holds_octets<To>(views.baseline);
    nonfinite =
        in_octets ? compare_octets<Caster>(views, shared) : compare_elements<Caster>(views, shared);
  } else {
    nonfinite = compare_elements<Caster>(views, shared);
  }
  if (__syncthreads_or(nonfinite) != 0) report_nonfinite(views, shared, number, job.totals);

  const std::uint32_t changes = count_changes(shared);
  if (changes == 0) {
    if (threadIdx.x == 0) job.manifest[number] = ManifestEntry();
    return;
  }
  const Record record = Record::best(changes, piece, sizeof(To));
  if (threadIdx.x == 0) shared.log_offset = reserve(job, number, changes, record);
  __syncthreads();
  if (shared.log_offset == kNoRoom) return;

  std::byte* to = job.log + shared.log_offset;
  if (record.form == Form::kPositions) {
    write_positions(shared, record, to);
  } else if (record.form == Form::kBitmap) {
    write_bitmap(shared, record, to);
  } else {
    write_whole(shared, piece, record, to);
  }
}

using DiffKernel = void (*)(DiffJob, std::uint32_t);

// In the order of Cast. One kernel for each, so that the widest does not set the others' registers.
const DiffKernel kKernels[kPublishingCasts] = {
    diff_pieces<CopyBits<std::uint8_t>>,           diff_pieces<CopyBits<std::uint16_t>>,
    diff_pieces<CopyBits<std::uint32_t>>,          diff_pieces<CopyBits<std::uint64_t>>,
    diff_pieces<Narrow<Cast::kFloat32ToBFloat16>>, diff_pieces<Narrow<Cast::kFloat32ToFloat16>>,
};

}  // namespace

void diff(const DiffJob& job, cudaStream_t stream) {
  check_call(cudaMemsetAsync(job.totals, 0, sizeof(DiffTotals), stream), "cudaMemsetAsync");
  for (int cast = 0; cast < kPublishingCasts; ++cast) {
    const std::uint32_t first = job.table.first_piece_of_cast[cast];
    const std::uint32_t count = job.table.first_piece_of_cast[cast + 1] - first;
    if (count != 0) launch(kKernels[cast], dim3(count), kThreads, stream, job, first);
  }
}

void load_diff_kernels() {
  for (const DiffKernel kernel : kKernels) load_kernel(kernel);
}

}  // namespace weightwire::cuda
