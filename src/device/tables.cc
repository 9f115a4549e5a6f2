#include "device/tables.h"

#include <algorithm>
#include <utility>

#include "base/failure.h"

namespace weightwire {
namespace {

template <class T>
std::size_t array_bytes(std::size_t count) {
  return align_up(count * sizeof(T), 64);
}

// Copies arrays, one after another, into one allocation.
class Uploader {
 public:
  Uploader(Backend& backend, std::byte* memory) : backend_(backend), next_(memory) {}

  template <class T>
  const T* upload(const std::vector<T>& items) {
    backend_.copy(next_, items.data(), items.size() * sizeof(T));
    return reinterpret_cast<const T*>(std::exchange(next_, next_ + array_bytes<T>(items.size())));
  }

 private:
  Backend& backend_;
  std::byte* next_;
};

}  // namespace

SourceTableMemory::SourceTableMemory(const SourcePieces& pieces, Backend& backend)
    : memory_(backend.allocate(bytes_for(pieces))), table_(pieces.numbering()) {
  std::vector<std::uint32_t> slab_of_piece;
  for (const std::uint32_t owner : pieces.owners()) {
    slab_of_piece.insert(slab_of_piece.end(), pieces.slabs()[owner].area.pieces(), owner);
  }
  Uploader uploader(backend, memory_.data());
  table_.slabs = uploader.upload(pieces.slabs());
  table_.slab_of_piece = uploader.upload(slab_of_piece);
}

std::size_t SourceTableMemory::bytes_for(const SourcePieces& pieces) {
  return array_bytes<SourceSlab>(pieces.slabs().size()) +
         array_bytes<std::uint32_t>(pieces.pieces());
}

SinkTableMemory::SinkTableMemory(const Shards& shards, const std::vector<Route>& routes,
                                 Backend& backend) {
  const Layout& layout = shards.layout();
  std::vector<SinkRoute> sink_routes;
  std::vector<Target> targets;
  std::vector<std::uint32_t> route_of_piece;
  std::uint32_t total = 0;
  for (const Route& route : routes) {
    SinkRoute entry{.first_target = static_cast<std::uint32_t>(targets.size()),
                    .targets = static_cast<std::uint32_t>(route.targets.size()),
                    .element_bytes = static_cast<std::uint32_t>(dtype_size(route.served))};
    for (const std::uint32_t index : route.targets) {
      const Slab& slab = layout.slabs.at(index);
      const LogicalTensor& tensor = layout.tensors[slab.tensor];
      const std::optional<Cast> cast = installing_cast(route.served, tensor.dtype);
      if (!cast || !lies_within(route.window, tensor.matrix())) {
        fail<LayoutError>("the trainer's plan for '{}' does not fit the tensor", tensor.name);
      }
      entry.area = {route.window, tensor.grid()};
      targets.push_back({slab.rect, shards.memory()[index].view, *cast});
    }
    entry.first_piece = number_pieces(entry.area, total);
    route_of_piece.resize(total, sink_routes.size());
    sink_routes.push_back(entry);
    pieces_of_source_.resize(route.source + 1, {entry.first_piece, entry.first_piece});
    pieces_of_source_.back().end = total;
  }

  const std::size_t head = array_bytes<SinkTable>(1);
  memory_ = backend.allocate(head + array_bytes<SinkRoute>(sink_routes.size()) +
                             array_bytes<Target>(targets.size()) +
                             array_bytes<std::uint32_t>(route_of_piece.size()));
  Uploader uploader(backend, memory_.data() + head);
  const SinkTable table{uploader.upload(sink_routes), uploader.upload(targets),
                        uploader.upload(route_of_piece)};
  backend.copy(memory_.data(), &table, sizeof table);
}

StagedChunk SinkTableMemory::chunk(std::uint32_t source, const std::byte* data,
                                   ChunkHeader header) const {
  const PieceRange range =
      source < pieces_of_source_.size() ? pieces_of_source_[source] : PieceRange{};
  header.first_piece = range.first + std::min(header.first_piece, range.end - range.first);
  return {data, memory_.as<SinkTable>(), header, range.end};
}

}  // namespace weightwire
