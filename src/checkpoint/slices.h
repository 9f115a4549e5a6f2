#pragma once

#include <vector>

#include "base/memory.h"
#include "checkpoint/file.h"
#include "checkpoint/safetensors.h"

namespace weightwire {

/// One rank's part of every tensor, in host memory. Tensors are cut along their first dimension, so
/// that each slice is one run of a file's bytes. Every rank holds the scalars, and what a
/// tensor names as its scales.
class Slices {
 public:
  struct Slice {
    LogicalTensor whole;
    Tensor view;
    Shape offset = {};
    /// Where it starts among its tensor's bytes.
    std::uint64_t first_byte = 0;
    std::span<std::byte> bytes = {};
  };

  /// Throws MemoryError.
  Slices(const std::vector<StoredTensor>& tensors, int rank, int world_size, int threads);

  [[nodiscard]] const std::vector<Slice>& all() const { return slices_; }

  /// `stored` has the same tensors, in any order. Both throw CheckpointError.
  void read(const std::vector<StoredTensor>& stored);
  void write(const std::vector<StoredTensor>& stored, const File& file) const;

 private:
  template <class Transfer>
  void transfer(const std::vector<StoredTensor>& stored, const Transfer& transfer) const;

  std::vector<Slice> slices_;
  Buffer memory_;
  int threads_;
};

}  // namespace weightwire
