// The bench's own work on its device, apart from the library's.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <variant>

#include "elements.h"
#include "weightwire/tensor.h"

namespace weightwire::bench {

using ElementStep = std::variant<Initialise, AdamW, Nudge, Widen>;

/// Every function returns once its work has ended on the device.
class Compute {
 public:
  virtual ~Compute() = default;

  /// The stream to give to the library.
  [[nodiscard]] virtual Stream stream() const = 0;
  /// Milliseconds until `enqueue`, and all that it put on stream(), has ended.
  virtual double time(const std::function<void()>& enqueue) = 0;

  virtual void for_each(std::uint64_t elements, const ElementStep& step) = 0;
  virtual std::uint64_t decode(std::span<const std::byte> weights) = 0;

  /// Copies in each way that the device has. Returns the milliseconds of the fastest. Both buffers
  /// are aligned to 64 bytes, as is their size.
  virtual double fastest_copy(std::byte* to, std::span<const std::byte> from) = 0;
};

std::unique_ptr<Compute> make_cpu_compute(int threads);
/// Only after make_cuda_backend() has worked.
std::unique_ptr<Compute> make_cuda_compute(int index);
/// 0 if there is no driver, or no CUDA in this build.
int count_gpus();

}  // namespace weightwire::bench
