// How a caller describes its own memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "weightwire/export.h"

struct CUstream_st;

namespace weightwire {

/// The numbers are part of the protocol.
enum class DType : std::uint8_t {
  kBFloat16 = 0,
  kFloat16 = 1,
  kFloat32 = 2,
  kFloat64 = 3,
  kFloat8E4M3FN = 4,
  kFloat8E4M3FNUZ = 5,
  kFloat8E5M2 = 6,
  kFloat8E5M2FNUZ = 7,
  kFloat8E8M0FNU = 8,
  kInt8 = 9,
  kInt16 = 10,
  kInt32 = 11,
  kInt64 = 12,
  kUInt8 = 13,
  kUInt16 = 14,
  kUInt32 = 15,
  kUInt64 = 16,
  kBool = 17,
  /// Its NaNs and infinities do not refuse a step.
  kComplex64 = 18,
  /// Values narrower than a byte, packed along the last dimension, whose extent counts bytes.
  kFloat4E2M1FNX2 = 19,
  kFloat6E2M3Packed = 20,
  kFloat6E3M2Packed = 21,
};

/// PyTorch's name for the dtype, such as "bfloat16".
WEIGHTWIRE_API std::string_view dtype_name(DType dtype);
/// Bytes per element.
WEIGHTWIRE_API std::size_t dtype_size(DType dtype);

/// Where memory lives.
struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// A cudaStream_t. Null is CUDA's default stream. The CPU ignores it.
using Stream = CUstream_st*;

using Shape = std::vector<std::int64_t>;

/// A borrowed view. The library may read it at any time, so its memory must stay in place until the
/// object it was added to is closed, suspended or rebound.
struct Tensor {
  /// The first element, at any alignment. May be null if there are no elements.
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  /// Empty for a scalar.
  Shape shape = {};
  /// In elements. Empty means contiguous, last dimension fastest.
  Shape strides = {};
  Device device = {};
};

/// Memory that has moved, with the views in it.
struct Relocation {
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t bytes = 0;
};

}  // namespace weightwire
