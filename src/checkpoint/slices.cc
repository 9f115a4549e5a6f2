#include "checkpoint/slices.h"

#include <fcntl.h>

#include <algorithm>

#include <unordered_map>
#include <unordered_set>

#include "base/threads.h"
#include "base/units.h"

namespace weightwire {

Slices::Slices(const std::vector<StoredTensor>& tensors, int rank, int world_size, int threads)
    : threads_(threads) {
  std::unordered_set<std::string_view> scales;
  for (const StoredTensor& stored : tensors) scales.insert(stored.tensor.scale_name);
  std::vector<std::size_t> sizes;
  std::size_t total = 0;
  for (const StoredTensor& stored : tensors) {
    const LogicalTensor& whole = stored.tensor;
    Slice& slice = slices_.emplace_back(
        Slice{whole, {.dtype = whole.dtype, .shape = whole.shape}, Shape(whole.shape.size())});
    std::size_t bytes = whole.matrix().elements() * dtype_size(whole.dtype);
    if (!whole.shape.empty() && bytes != 0 && !scales.contains(whole.name)) {
      const std::int64_t extent = whole.shape.front();
      const auto start_of = [&](std::int64_t each) {
        return std::min((extent + world_size - 1) / world_size * each, extent);
      };
      slice.offset.front() = start_of(rank);
      slice.view.shape.front() = start_of(rank + 1) - start_of(rank);
      slice.first_byte = bytes / extent * slice.offset.front();
      bytes = bytes / extent * slice.view.shape.front();
    }
    total += align_up(sizes.emplace_back(bytes), 64);
  }
  memory_ = allocate_host(total);
  std::byte* next = memory_.data();
  for (std::size_t i = 0; i < slices_.size(); next += align_up(sizes[i++], 64)) {
    slices_[i].bytes = {next, sizes[i]};
    slices_[i].view.data = next;
  }
}

template <class Transfer>
void Slices::transfer(const std::vector<StoredTensor>& stored, const Transfer& transfer) const {
  constexpr std::size_t kMostAtOnce = 16 * kMiB;
  struct Task {
    const StoredTensor* stored = nullptr;
    std::uint64_t at = 0;
    std::span<std::byte> bytes;
  };
  std::unordered_map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& each : stored) by_name[each.tensor.name] = &each;
  std::vector<Task> tasks;
  for (const Slice& slice : slices_) {
    const StoredTensor* place = by_name.at(slice.whole.name);
    for (std::size_t done = 0; done < slice.bytes.size(); done += kMostAtOnce) {
      tasks.push_back(
          {place, place->offset + slice.first_byte + done,
           slice.bytes.subspan(done, std::min(kMostAtOnce, slice.bytes.size() - done))});
    }
  }
  ThreadPool pool(threads_);
  for_each_or_throw(pool, tasks.size(), [&](std::size_t index) {
    transfer(*tasks[index].stored, tasks[index].at, tasks[index].bytes);
  });
}

void Slices::read(const std::vector<StoredTensor>& stored) {
  transfer(stored, [](const StoredTensor& place, std::uint64_t at, std::span<std::byte> bytes) {
    File(place.file, O_RDONLY).read(at, bytes);
  });
}

void Slices::write(const std::vector<StoredTensor>& stored, const File& file) const {
  transfer(stored, [&](const StoredTensor& /*place*/, std::uint64_t at,
                       std::span<std::byte> bytes) { file.write(at, bytes); });
}

}  // namespace weightwire
