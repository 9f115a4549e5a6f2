// One warp for each changed piece, and one plain store for each sparse change. No store is wider
// than the elements that it sets, so neighbours that share a memory sector are never disturbed.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "delta/cast.h"
#include "delta/reader.h"

namespace weightwire::cuda {
namespace {

constexpr std::uint32_t kThreads = 128;
constexpr std::uint32_t kChunksPerLaunch = 96;

// Travels as the launch's argument, so that an install needs no buffer and no copy.
struct ChunkList {
  StagedChunk chunks[kChunksPerLaunch];
  /// Chunk i's blocks end here.
  std::uint32_t block_ends[kChunksPerLaunch];
  std::uint32_t count;
};
static_assert(sizeof(ChunkList) <= 4096, "CUDA's limit on the arguments of a launch");

template <class Caster>
__device__ __forceinline__ void write_whole(const Change& change, const Clip& clip,
                                            std::uint32_t lane) {
  using From = typename Caster::From;
  const std::uint32_t cols = change.piece.cols;
  const From* from = reinterpret_cast<const From*>(change.data) + clip.row * cols + clip.col;
  if (kIsCopy<Caster> && clip.view.col_stride == sizeof(From)) {
    copy_rows(clip.view.data, clip.view.row_stride, reinterpret_cast<const std::byte*>(from),
              cols * sizeof(From), clip.rows, clip.cols * sizeof(From), lane);
    return;
  }
  for (std::uint32_t i = lane; i < clip.rows * clip.cols; i += kWarp) {
    const std::uint32_t row = i / clip.cols;
    const std::uint32_t col = i % clip.cols;
    store(clip.view.at(row, col), Caster::apply(from[row * cols + col]));
  }
}

// Each lane takes one bit of the record's index at a time, and sets the value of a set bit.
template <class Caster>
__device__ __forceinline__ void write_sparse(const Change& change, const Clip& clip,
                                             std::uint32_t lane) {
  const auto* values = reinterpret_cast<const typename Caster::From*>(change.data);
  const std::uint32_t first = index_bits_at(change.record);
  const std::uint32_t bits = (change.record.used_bytes - first) * 8;
  std::uint32_t done = 0;
  for (std::uint32_t bit = lane; bit - lane < bits; bit += kWarp) {
    const bool set =
        bit < bits &&
        (static_cast<std::uint32_t>(change.data[first + bit / 8]) >> (bit % 8) & 1) != 0;
    const std::uint32_t word = __ballot_sync(kAllLanes, set);
    const std::uint32_t nth = done + rank_in(word, lane);
    done += __popc(word);
    if (!set) continue;
    const auto value = Caster::apply(values[nth]);
    if (std::byte* at = clip.at(change.piece, position_of(change, nth, bit))) store(at, value);
  }
}

__global__ void __launch_bounds__(kThreads) install_pieces(const __grid_constant__ ChunkList list) {
  std::uint32_t low = 0;
  for (std::uint32_t high = list.count - 1; low < high;) {
    const std::uint32_t middle = (low + high) / 2;
    if (list.block_ends[middle] > blockIdx.x) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const StagedChunk& chunk = list.chunks[low];
  const std::uint32_t block = blockIdx.x - (low == 0 ? 0 : list.block_ends[low - 1]);
  const std::uint32_t index = (block * kThreads + threadIdx.x) / kWarp;
  const std::uint32_t lane = threadIdx.x % kWarp;
  if (index >= chunk.header.entries) return;

  const Change change = read_change(chunk, index);
  const Target* target = chunk.table->targets + change.route->first_target;
  for (const Target* end = target + change.route->targets; target != end; ++target) {
    const Clip clip = Clip::of(change.piece, *target);
    visit_cast<Direction::kInstalling>(target->cast, [&](auto caster) {
      if (change.record.form == Form::kWhole) {
        write_whole<decltype(caster)>(change, clip, lane);
      } else {
        write_sparse<decltype(caster)>(change, clip, lane);
      }
    });
  }
}

}  // namespace

void install(const StagedChunk* chunks, std::size_t count, cudaStream_t stream) {
  for (std::size_t done = 0; done < count;) {
    ChunkList list{};
    std::uint32_t blocks = 0;
    for (; done < count && list.count < kChunksPerLaunch; ++done, ++list.count) {
      blocks += blocks_for(chunks[done].header.entries, kThreads / kWarp);
      list.chunks[list.count] = chunks[done];
      list.block_ends[list.count] = blocks;
    }
    launch(install_pieces, dim3(blocks), kThreads, stream, list);
  }
}

void load_install_kernel() { load_kernel(install_pieces); }

}  // namespace weightwire::cuda
