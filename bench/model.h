// The bench's tensors, and how ranks cut them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "options.h"

namespace weightwire::bench {

struct ModelTensor {
  /// With the served dtype. bfloat16 tensors are trained, and the others are frozen.
  LogicalTensor tensor;
  /// The dimension that engine ranks cut, or none if each holds it all.
  std::optional<std::size_t> engine_cut = {};
  std::optional<StoredTensor> stored = {};
  /// Where it starts in a contiguous copy of the whole model.
  std::size_t mirror_offset = 0;

  [[nodiscard]] bool trained() const { return tensor.dtype == DType::kBFloat16; }
};

/// A rank's contiguous copy of a box: a range of one dimension of a tensor.
struct Share {
  const ModelTensor* of = nullptr;
  Shape shape;
  Shape offset;
  std::size_t arena_offset = 0;
  /// In the whole tensor it is `runs` runs of bytes, `run_stride` apart, from `first_byte` on.
  std::size_t runs = 1;
  std::size_t run_bytes = 0;
  std::size_t run_stride = 0;
  std::size_t first_byte = 0;

  [[nodiscard]] std::size_t bytes() const { return runs * run_bytes; }
};

/// All that one rank holds, in one allocation: first the trained tensors, then the frozen.
struct Arena {
  std::vector<Share> shares;
  std::size_t trained_bytes = 0;
  std::size_t bytes = 0;
};

class Model {
 public:
  /// Reads a checkpoint's headers, or makes up a Llama of the size asked for.
  explicit Model(const Options& options);

  [[nodiscard]] const std::vector<ModelTensor>& tensors() const { return tensors_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t elements() const { return elements_; }

  /// As FSDP cuts: every tensor along its first dimension.
  [[nodiscard]] Arena trainer_arena(int rank, int world_size) const;
  /// As tensor parallelism cuts.
  [[nodiscard]] Arena engine_arena(int rank, int world_size) const;

 private:
  void add(std::string name, Shape shape);
  void make_llama(std::size_t bytes);
  void read_checkpoint(const std::string& path);

  std::vector<ModelTensor> tensors_;
  std::size_t bytes_ = 0;
  std::uint64_t elements_ = 0;
};

}  // namespace weightwire::bench
