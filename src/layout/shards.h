// Turns a caller's views into slabs.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "layout/layout.h"
#include "weightwire/tensor.h"

namespace weightwire {

/// One call of add(), on either side.
struct Shard {
  std::string name;
  Tensor tensor;
  Shape global_shape = {};
  Shape offset = {};
  /// Publishers only.
  std::optional<DType> serve_as = {};
  bool allow_nonfinite = false;
};

/// Where a slab is.
struct SlabMemory {
  View view;
  DType stored = DType::kBFloat16;
  bool allow_nonfinite = false;
};

/// All that one rank has declared.
class Shards {
 public:
  /// Throws LayoutError, and then has added nothing.
  void add(Shard shard);

  /// Throws a LayoutError for views that would overwrite each other. Tied ones are allowed.
  void require_disjoint_memory() const;

  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// One for each slab of layout().
  [[nodiscard]] const std::vector<SlabMemory>& memory() const { return memory_; }
  [[nodiscard]] Device device() const { return device_.value_or(Device::cpu()); }
  /// The size of all slabs in the layout's dtypes, counting tied ones once.
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] const std::string& name_of(std::size_t slab) const {
    return layout_.tensors[layout_.slabs[slab].tensor].name;
  }

 private:
  [[nodiscard]] std::vector<std::string> problems_with(const Shard& shard) const;
  void add_slabs(const Shard& shard, std::uint32_t tensor);
  void add_slab(std::uint32_t tensor, const Rect& rect, const SlabMemory& memory);

  Layout layout_;
  std::vector<SlabMemory> memory_;
  std::optional<Device> device_;
  std::unordered_map<std::string, std::uint32_t> tensor_by_name_;
  std::unordered_multimap<const std::byte*, std::uint32_t> slabs_by_address_;
};

}  // namespace weightwire
