// The bench's tensors.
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
  std::optional<StoredTensor> stored = {};
  /// What its name says of it.
  std::optional<int> layer = {};
  std::optional<int> expert = {};
  /// The dimension that tensor parallelism cuts, if it cuts one.
  std::optional<std::size_t> tp_dimension = {};
  /// Where it starts in a contiguous copy of the whole model.
  std::size_t mirror_offset = 0;

  [[nodiscard]] bool trained() const { return tensor.dtype == DType::kBFloat16; }
};

class Model {
 public:
  /// Reads a checkpoint's headers, or makes up a model of the size asked for.
  explicit Model(const Options& options);

  [[nodiscard]] const std::vector<ModelTensor>& tensors() const { return tensors_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t elements() const { return elements_; }
  [[nodiscard]] int layers() const { return layers_; }
  /// In each layer, of those that are tensors of their own.
  [[nodiscard]] int experts() const { return experts_; }

 private:
  void add(std::string name, Shape shape);
  void make_llama(const Options& options);
  void make_equal_tensors(const Options& options);
  void read_checkpoint(const std::string& path);

  std::vector<ModelTensor> tensors_;
  std::size_t bytes_ = 0;
  std::uint64_t elements_ = 0;
  int layers_ = 1;
  int experts_ = 0;
};

}  // namespace weightwire::bench
