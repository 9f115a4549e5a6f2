#include "rank.h"

#include <algorithm>

namespace weightwire::bench {
namespace {

Device choose_device(const Options& options, int place) {
  if (options.device == "cpu") return Device::cpu();
  return Device::cuda(place % std::max(count_gpus(), 1));
}

}  // namespace

Rank::Rank(const Setting& shared, Arena held, int place)
    : setting(shared),
      arena(std::move(held)),
      device(choose_device(setting.options, place)),
      backend(make_backend(device, 1)),
      compute(device == Device::cpu() ? make_cpu_compute(setting.options.threads)
                                      : make_cuda_compute(device.index)),
      weights(backend->allocate(arena.bytes)),
      pool_(setting.options.threads) {}

Tensor Rank::tensor_of(const Share& share) const {
  return {.data = weights.data() + share.arena_offset,
          .dtype = share.of->tensor.dtype,
          .shape = share.shape,
          .device = device};
}

void Rank::beside_mirror(
    const std::function<void(const Share&, std::span<const std::byte>, std::byte*)>& visit) const {
  std::vector<std::byte> downloaded;
  for (const Share& share : arena.shares) {
    const std::byte* ours = weights.data() + share.arena_offset;
    if (device != Device::cpu()) {
      downloaded.resize(std::max(downloaded.size(), share.bytes()));
      backend->copy(downloaded.data(), ours, share.bytes());
      ours = downloaded.data();
    }
    std::byte* mirror = setting.mirror.data() + share.of->mirror_offset + share.first_byte;
    constexpr std::size_t kPart = 64 * kKiB;
    const std::size_t parts = (share.run_bytes + kPart - 1) / kPart;
    pool_.for_each(share.runs * parts, [&](std::size_t task, int /*thread*/) {
      const std::size_t run = task / parts;
      const std::size_t at = task % parts * kPart;
      visit(share, {ours + run * share.run_bytes + at, std::min(kPart, share.run_bytes - at)},
            mirror + run * share.run_stride + at);
    });
  }
}

void serve_one(Pipe& pipe, const Handlers& handlers, Seconds timeout) {
  if (const std::optional<Json> request = pipe.receive(timeout)) {
    pipe.send(handlers.at(request->at("do").get<std::string>())(*request));
  }
}

}  // namespace weightwire::bench
