#include "layout/shards.h"

#include <algorithm>

#include "base/failure.h"
#include "layout/dtype.h"
#include "layout/footprint.h"

namespace weightwire {
namespace {

bool has_elements(const Shape& shape) { return std::count(shape.begin(), shape.end(), 0) == 0; }

std::string describe(Device device) {
  return device.kind == Device::Kind::kCpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

Shape byte_strides(const Tensor& tensor) {
  Shape strides(tensor.shape.size());
  const auto element = static_cast<std::int64_t>(dtype_size(tensor.dtype));
  std::int64_t contiguous = element;
  for (std::size_t d = strides.size(); d-- > 0; contiguous *= tensor.shape[d]) {
    if (tensor.shape[d] == 1) continue;  // frameworks leave any stride here
    strides[d] = tensor.strides.empty() ? contiguous : tensor.strides[d] * element;
  }
  return strides;
}

void check_strides(const Tensor& tensor, std::vector<std::string>& problems) {
  if (tensor.strides.empty()) return;
  if (tensor.strides.size() != tensor.shape.size()) {
    problems.push_back(fmt::format("strides {} do not go with shape {}; give one a dimension",
                                   weightwire::describe(tensor.strides),
                                   weightwire::describe(tensor.shape)));
    return;
  }
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    const std::int64_t most = kMaxTensorElements / std::max<std::int64_t>(tensor.shape[d], 1);
    if (tensor.shape[d] > 1 && (tensor.strides[d] > most || tensor.strides[d] < -most)) {
      problems.push_back(fmt::format("stride {} is beyond any memory", tensor.strides[d]));
    }
  }
}

void check_box(const Shard& shard, std::vector<std::string>& problems) {
  const Shape& shape = shard.tensor.shape;
  if (shard.global_shape.size() != shape.size() || shard.offset.size() != shape.size()) {
    problems.push_back(
        fmt::format("shape {}, global_shape {} and offset {} must have as many dimensions each",
                    weightwire::describe(shape), weightwire::describe(shard.global_shape),
                    weightwire::describe(shard.offset)));
    return;
  }
  if (!has_elements(shape)) return;  // FSDP gives empty shards any offset
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shard.offset[d] < 0 || shard.offset[d] > shard.global_shape[d] - shape[d]) {
      problems.push_back(
          fmt::format("a view of shape {} at offset {} reaches outside global_shape {}",
                      weightwire::describe(shape), weightwire::describe(shard.offset),
                      weightwire::describe(shard.global_shape)));
      return;
    }
  }
}

// One dimension of a box: its rows in the tensor's matrix, and its bytes in memory.
struct Axis {
  std::int64_t extent;
  std::int64_t matrix_stride;
  std::int64_t byte_stride;
};

}  // namespace

std::vector<std::string> Shards::problems_with(const Shard& shard) const {
  const Tensor& tensor = shard.tensor;
  std::vector<std::string> problems;
  if (shard.name.empty() || shard.name.size() > kMaxNameBytes) {
    problems.push_back(fmt::format("a name has 1 to {} bytes", kMaxNameBytes));
  }
  for (const Shape* shape : {&tensor.shape, &shard.global_shape}) {
    if (const std::string problem = shape_problem(*shape); !problem.empty()) {
      problems.push_back(fmt::format("shape {} {}", weightwire::describe(*shape), problem));
      return problems;
    }
  }
  const DType dtype = shard.serve_as.value_or(tensor.dtype);
  if (!is_dtype(static_cast<std::uint8_t>(tensor.dtype)) ||
      !is_dtype(static_cast<std::uint8_t>(dtype))) {
    problems.emplace_back("its dtype is not a DType");
    return problems;
  }
  check_strides(tensor, problems);
  check_box(shard, problems);
  if (!publishing_cast(tensor.dtype, dtype)) {
    problems.push_back(
        fmt::format("{} cannot be served as {}; only float32 is cast, to bfloat16 or float16",
                    dtype_name(tensor.dtype), dtype_name(dtype)));
  }
  if (has_elements(tensor.shape)) {
    if (tensor.data == nullptr) problems.emplace_back("it has elements, and a null pointer");
    if (device_ && *device_ != tensor.device) {
      problems.push_back(fmt::format("it is on {}, and earlier tensors are on {}; use one device",
                                     describe(tensor.device), describe(*device_)));
    }
  }
  if (const auto known = tensor_by_name_.find(shard.name); known != tensor_by_name_.end()) {
    const LogicalTensor& earlier = layout_.tensors[known->second];
    if (earlier.shape != shard.global_shape || earlier.dtype != dtype) {
      problems.push_back(fmt::format("it is {} {} here, and was {} {} when first added",
                                     dtype_name(dtype), weightwire::describe(shard.global_shape),
                                     dtype_name(earlier.dtype),
                                     weightwire::describe(earlier.shape)));
    }
  }
  return problems;
}

void Shards::add(Shard shard) {
  if (shard.global_shape.empty()) shard.global_shape = shard.tensor.shape;
  if (shard.offset.empty()) shard.offset.resize(shard.tensor.shape.size());
  refuse_layout(fmt::format("cannot add '{}'", shard.name.substr(0, kMaxNameBytes)),
                problems_with(shard));

  const auto [entry, is_new] = tensor_by_name_.try_emplace(shard.name, layout_.tensors.size());
  if (is_new) {
    layout_.tensors.push_back(
        {shard.name, shard.global_shape, shard.serve_as.value_or(shard.tensor.dtype)});
  }
  if (!has_elements(shard.tensor.shape)) return;
  device_ = shard.tensor.device;
  add_slabs(shard, entry->second);
}

void Shards::add_slabs(const Shard& shard, std::uint32_t tensor) {
  const Shape strides = byte_strides(shard.tensor);
  const auto element = static_cast<std::int64_t>(dtype_size(shard.tensor.dtype));
  Rect rect{0, 0, 1, 1};
  View view{static_cast<std::byte*>(shard.tensor.data), 0, element};

  // From the last dimension outward: first the columns, then as many dimensions as continue the
  // rows both in the matrix and in memory. The others repeat the slab.
  std::vector<Axis> repeats;
  std::int64_t matrix_stride = 0;
  for (std::size_t d = strides.size(); d-- > 0;) {
    if (shard.global_shape[d] == 1) continue;
    const std::int64_t extent = shard.tensor.shape[d];
    if (matrix_stride == 0) {
      rect.col = shard.offset[d];
      rect.cols = extent;
      if (extent > 1) view.col_stride = strides[d];
      matrix_stride = 1;
      continue;
    }
    rect.row += shard.offset[d] * matrix_stride;
    if (matrix_stride == 1) view.row_stride = strides[d];
    if (repeats.empty() && matrix_stride == rect.rows &&
        strides[d] == view.row_stride * rect.rows) {
      rect.rows *= extent;
    } else if (extent > 1) {
      repeats.push_back({extent, matrix_stride, strides[d]});
    }
    matrix_stride *= shard.global_shape[d];
  }

  std::int64_t count = 1;
  for (const Axis& axis : repeats) count *= axis.extent;
  for (std::int64_t i = 0; i < count; ++i) {
    Rect moved = rect;
    View at = view;
    std::int64_t rest = i;
    for (const Axis& axis : repeats) {
      moved.row += rest % axis.extent * axis.matrix_stride;
      at.data += rest % axis.extent * axis.byte_stride;
      rest /= axis.extent;
    }
    add_slab(tensor, moved, {at, shard.tensor.dtype, shard.allow_nonfinite});
  }
}

void Shards::add_slab(std::uint32_t tensor, const Rect& rect, const SlabMemory& memory) {
  const auto index = static_cast<std::uint32_t>(layout_.slabs.size());
  std::uint32_t storage = index;
  const auto [first, last] = slabs_by_address_.equal_range(memory.view.data);
  for (auto other = first; other != last; ++other) {
    const Slab& slab = layout_.slabs[other->second];
    const SlabMemory& theirs = memory_[other->second];
    if (theirs.view == memory.view && theirs.stored == memory.stored && slab.rect == rect &&
        layout_.tensors[slab.tensor].dtype == layout_.tensors[tensor].dtype) {
      if (slab.tensor == tensor) return;  // declared twice, to no effect
      storage = slab.storage;
    }
  }
  slabs_by_address_.emplace(memory.view.data, index);
  layout_.slabs.push_back({tensor, rect, storage});
  memory_.push_back(memory);
}

std::size_t Shards::bytes() const {
  std::size_t total = 0;
  for (std::size_t i = 0; i < layout_.slabs.size(); ++i) {
    const Slab& slab = layout_.slabs[i];
    if (slab.storage != i) continue;
    total += slab.rect.elements() * dtype_size(layout_.tensors[slab.tensor].dtype);
  }
  return total;
}

void Shards::require_disjoint_memory() const {
  std::vector<std::pair<Footprint, std::size_t>> sorted;
  for (std::size_t i = 0; i < layout_.slabs.size(); ++i) {
    const Slab& slab = layout_.slabs[i];
    if (slab.storage != i) continue;
    sorted.emplace_back(Footprint(memory_[i].view, slab.rect, dtype_size(memory_[i].stored)), i);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const auto& a, const auto& b) { return a.first.begin() < b.first.begin(); });
  const auto label = [this](std::size_t i) {
    const Slab& slab = layout_.slabs[i];
    return fmt::format("'{}' {}", name_of(i), layout_.tensors[slab.tensor].describe(slab.rect));
  };
  std::vector<std::string> problems;
  for (auto a = sorted.begin(); a != sorted.end(); ++a) {
    if (a->first.overlaps_itself()) {
      problems.push_back(label(a->second) + " has strides that put two elements in one place");
      continue;
    }
    for (auto b = a + 1; b != sorted.end() && b->first.begin() < a->first.end(); ++b) {
      if (b->first.overlaps_itself() || !a->first.overlaps(b->first)) continue;
      problems.push_back(fmt::format(
          "{} and {} overlap in memory, and are not tied: tied views have the same pointer, "
          "shape, strides and offset",
          label(a->second), label(b->second)));
    }
  }
  refuse_layout("these views would overwrite each other", problems);
}

}  // namespace weightwire
