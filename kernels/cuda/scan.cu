// Finds the FP8 scales, and takes the snapshots. One block for each piece.
#include "cuda/compare.cuh"
#include "cuda/kernels.h"

namespace weightwire::cuda {
namespace {

// Lanes that share a scale leave it to the lowest of them. `scale` is null in idle lanes.
__device__ __forceinline__ void raise_scale(std::uint32_t* scale, std::uint32_t size) {
  const auto mine = static_cast<unsigned long long>(reinterpret_cast<std::uintptr_t>(scale));
  bool left_to_another = scale == nullptr;
#pragma unroll
  for (std::uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const std::uint32_t other = __shfl_xor_sync(kAllLanes, size, distance);
    if (__shfl_xor_sync(kAllLanes, mine, distance) != mine) continue;
    size = max_of(size, other);
    // Only a lane whose partner still stands for the pair may stand down.
    left_to_another |= (threadIdx.x & (2 * distance - 1)) == distance;
  }
  if (left_to_another) return;
  const std::uint32_t needed = scale_for(size);
  if (needed > *scale) atomicMax(scale, needed);
}

template <class Caster>
__device__ __forceinline__ void scan_piece(const SourceSlab& slab, const Piece& piece) {
  using From = typename Caster::From;
  const bool snapshots = slab.origin.data != nullptr;
  const View to = slab.at(slab.weights, piece);
  const View from = snapshots ? slab.at(slab.origin, piece) : to;
  const auto scale_of = [&](std::uint32_t position) {
    return piece.holds(position) ? slab.scales.at(piece.row + piece.row_of(position),
                                                  piece.col + piece.col_of(position))
                                 : nullptr;
  };
  if (comes_in_octets<Caster>(piece, from) && holds_octets<From>(to)) {
    Octet<From> stored[kOctetsPerThread] = {};
#pragma unroll
    for (std::uint32_t k = 0; k < kOctetsPerThread; ++k) {
      const std::uint32_t position = (k * kThreads + threadIdx.x) * 8;
      if (piece.holds(position)) stored[k] = octet_at<From>(from, piece, position);
    }
#pragma unroll
    for (std::uint32_t k = 0; k < kOctetsPerThread; ++k) {
      const std::uint32_t position = (k * kThreads + threadIdx.x) * 8;
      if (snapshots && piece.holds(position)) octet_at<From>(to, piece, position) = stored[k];
      From largest = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = max_of(largest, Caster::finite_size(stored[k][i]));
      raise_scale(scale_of(position), Caster::widen(largest));
    }
    return;
  }
  for (std::uint32_t position = threadIdx.x; position - threadIdx.x < piece.span();
       position += kThreads) {
    From bits = 0;
    if (piece.holds(position)) {
      bits = load<From>(from.at(piece.row_of(position), piece.col_of(position)));
      if (snapshots) store(to.at(piece.row_of(position), piece.col_of(position)), bits);
    }
    raise_scale(scale_of(position), Caster::widen(Caster::finite_size(bits)));
  }
}

__global__ void __launch_bounds__(kThreads)
    scan_pieces(const SourceTable table, std::uint32_t first) {
  const std::uint32_t number = first + blockIdx.x;
  const SourceSlab& slab = table.slabs[table.slab_of_piece[number]];
  const Piece piece = slab.area.piece(number - slab.first_piece);
  visit_cast<Direction::kPublishing>(slab.cast, [&](auto caster) {
    if constexpr (kQuantizes<decltype(caster)>) scan_piece<decltype(caster)>(slab, piece);
  });
}

}  // namespace

void find_scales(const DiffJob& job, cudaStream_t stream) {
  if (job.scale_bytes == 0) return;
  check_call(cudaMemsetAsync(job.scales, 0, job.scale_bytes, stream), "cudaMemsetAsync");
  for (const Phase phase : {Phase::kEarly, Phase::kLate}) {
    const PieceRange range = job.table.quantized(phase);
    if (range.size() != 0) {
      launch(scan_pieces, dim3(range.size()), kThreads, stream, job.table, range.first);
    }
  }
}

void load_scan_kernel() { load_kernel(scan_pieces); }

}  // namespace weightwire::cuda
