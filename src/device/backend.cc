#include "device/backend.h"

#include "base/failure.h"
#include "base/log.h"
#include "layout/footprint.h"

namespace weightwire {
namespace {

void require_accessible(const Shards& shards, Backend& backend, bool write) {
  std::vector<std::string> problems;
  const Layout& layout = shards.layout();
  std::vector<bool> reported(layout.tensors.size());
  for (std::size_t i = 0; i < layout.slabs.size(); ++i) {
    const Slab& slab = layout.slabs[i];
    const SlabMemory& memory = shards.memory()[i];
    const Footprint bytes(memory.view, slab.rect, dtype_size(memory.stored));
    const auto reachable = [&](std::int64_t address) {
      const std::int64_t from_first = address - reinterpret_cast<std::intptr_t>(memory.view.data);
      return backend.can_access(memory.view.data + from_first, write);
    };
    if (reported[slab.tensor] || (reachable(bytes.begin()) && reachable(bytes.end() - 1))) continue;
    reported[slab.tensor] = true;
    problems.push_back(fmt::format(
        "'{}' is not {} memory on the device that it names; check its pointer, shape and device",
        shards.name_of(i), write ? "writable" : "readable"));
  }
  refuse_layout("some views cannot be reached", problems);
}

}  // namespace

std::unique_ptr<Backend> make_backend(Device device, int threads) {
  return device.kind == Device::Kind::kCpu ? make_cpu_backend(threads)
                                           : make_cuda_backend(device.index);
}

std::unique_ptr<Backend> open_backend(const Shards& shards, int threads, bool write) {
  std::unique_ptr<Backend> backend = make_backend(shards.device(), threads);
  require_accessible(shards, *backend, write);
  return backend;
}

void finish_passes(Backend& backend) noexcept {
  try {
    backend.wait_for_passes();
  } catch (const std::exception& error) {
    log_text(LogLevel::kInfo, error.what());
  }
}

}  // namespace weightwire
