#include "layout/catalog.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_set>

#include "base/failure.h"
#include "layout/dtype.h"

namespace weightwire {
namespace {

auto order_of(const Rect& rect) { return std::tuple(rect.row, rect.col, rect.rows, rect.cols); }

void subtract(std::vector<Rect>& rects, const Rect& cut) {
  std::vector<Rect> left;
  for (const Rect& rect : rects) {
    const Rect both = intersect(rect, cut);
    if (both.empty()) {
      left.push_back(rect);
      continue;
    }
    for (const Rect& part :
         {Rect{rect.row, rect.col, both.row - rect.row, rect.cols},
          Rect{both.row, rect.col, both.rows, both.col - rect.col},
          Rect{both.row, both.col_end(), both.rows, rect.col_end() - both.col_end()},
          Rect{both.row_end(), rect.col, rect.row_end() - both.row_end(), rect.cols}}) {
      if (!part.empty()) left.push_back(part);
    }
  }
  rects = std::move(left);
}

// Cuts a window between rows of tiles, into at most `most` parts that are each worth a route.
std::vector<Rect> share_out(const Area& window, std::size_t most) {
  constexpr std::int64_t kFewestPieces = 16;
  const std::int64_t parts = std::max<std::int64_t>(
      1,
      std::min({static_cast<std::int64_t>(most), window.down(), window.pieces() / kFewestPieces}));
  const auto row_at = [&](std::int64_t part) {
    return (window.first_tile_row() + window.down() * part / parts) << window.grid.row_shift();
  };
  std::vector<Rect> shares;
  shares.reserve(parts);
  for (std::int64_t part = 0; part < parts; ++part) {
    const Rect band{row_at(part), window.rect.col, row_at(part + 1) - row_at(part),
                    window.rect.cols};
    shares.push_back(intersect(band, window.rect));
  }
  return shares;
}

}  // namespace

Catalog::Catalog(const std::vector<Layout>& sources) {
  std::vector<std::string> problems;
  for (std::uint32_t source = 0; source < sources.size(); ++source) {
    const Layout& layout = sources[source];
    std::vector<std::size_t> entry_of;
    for (const LogicalTensor& tensor : layout.tensors) {
      const auto [at, is_new] = entry_by_name_.try_emplace(tensor.name, entries_.size());
      if (is_new) entries_.push_back({tensor, source});
      entry_of.push_back(at->second);
      const Entry& entry = entries_[at->second];
      if (entry.tensor.shape == tensor.shape && entry.tensor.dtype == tensor.dtype) continue;
      problems.push_back(fmt::format("'{}' is {} {} on trainer rank {}, and {} {} on rank {}",
                                     tensor.name, dtype_name(entry.tensor.dtype),
                                     describe(entry.tensor.shape), entry.first_source,
                                     dtype_name(tensor.dtype), describe(tensor.shape), source));
    }
    for (std::uint32_t index = 0; index < layout.slabs.size(); ++index) {
      const Slab& slab = layout.slabs[index];
      Entry& entry = entries_[entry_of[slab.tensor]];
      if (entry.tensor.shape != layout.tensors[slab.tensor].shape) continue;
      entry.boxes.push_back({slab.rect, {{source, index, slab.storage}}});
    }
  }
  for (Entry& entry : entries_) {
    entry.merge_boxes();
    entry.check_cover(problems);
  }
  refuse_layout("the trainer's shards do not make whole tensors", problems);
}

void Catalog::Entry::merge_boxes() {
  std::stable_sort(boxes.begin(), boxes.end(),
                   [](const Box& a, const Box& b) { return order_of(a.rect) < order_of(b.rect); });
  std::vector<Box> distinct;
  for (Box& box : boxes) {
    if (!distinct.empty() && distinct.back().rect == box.rect) {
      distinct.back().holders.push_back(box.holders.front());
      continue;
    }
    box.reach = std::max(box.rect.row_end(), distinct.empty() ? 0 : distinct.back().reach);
    distinct.push_back(std::move(box));
  }
  boxes = std::move(distinct);
}

void Catalog::Entry::check_cover(std::vector<std::string>& problems) const {
  std::int64_t covered = 0;
  for (const Box& box : boxes) {
    covered += box.rect.elements();
    for (const Box* other : boxes_touching(box.rect)) {
      if (other == &box) continue;
      problems.push_back(fmt::format(
          "'{}': trainer rank {} holds {} and rank {} holds {}; boxes must be equal or apart",
          tensor.name, box.holders.front().source, tensor.describe(box.rect),
          other->holders.front().source, tensor.describe(other->rect)));
      return;
    }
  }
  if (covered == tensor.matrix().elements()) return;
  std::vector<Rect> holes = {tensor.matrix()};
  for (const Box& box : boxes) subtract(holes, box.rect);
  problems.push_back(fmt::format("'{}' {}, first declared by trainer rank {}: no rank holds {}",
                                 tensor.name, describe(tensor.shape), first_source,
                                 tensor.describe(holes.front())));
}

std::vector<const Catalog::Box*> Catalog::Entry::boxes_touching(const Rect& rect) const {
  std::vector<const Box*> found;
  auto box = std::partition_point(boxes.begin(), boxes.end(),
                                  [&](const Box& each) { return each.reach <= rect.row; });
  for (; box != boxes.end() && box->rect.row < rect.row_end(); ++box) {
    if (!intersect(box->rect, rect).empty()) found.push_back(&*box);
  }
  return found;
}

bool Catalog::Entry::tied_to(const Entry& other, const Rect& rect) const {
  const auto same_memory = [](const Holder& a, const Holder& b) {
    return a.source == b.source && a.storage == b.storage;
  };
  const std::vector<const Box*> ours = boxes_touching(rect);
  const std::vector<const Box*> theirs = other.boxes_touching(rect);
  return std::equal(
      ours.begin(), ours.end(), theirs.begin(), theirs.end(), [&](const Box* a, const Box* b) {
        return std::find_first_of(a->holders.begin(), a->holders.end(), b->holders.begin(),
                                  b->holders.end(), same_memory) != a->holders.end();
      });
}

std::vector<const Catalog::Entry*> Catalog::look_up(const Layout& sink,
                                                    std::vector<std::string>& problems) const {
  std::vector<const Entry*> found;
  std::vector<std::size_t> unknown;
  for (const LogicalTensor& tensor : sink.tensors) {
    const auto at = entry_by_name_.find(tensor.name);
    const Entry* entry = at == entry_by_name_.end() ? nullptr : &entries_[at->second];
    const std::size_t before = problems.size();
    if (entry == nullptr) {
      unknown.push_back(problems.size());
      problems.push_back(fmt::format("'{}' is not published", tensor.name));
    }
    if (entry != nullptr && entry->tensor.shape != tensor.shape) {
      problems.push_back(fmt::format("'{}' has shape {} here, and {} on the trainer", tensor.name,
                                     describe(tensor.shape), describe(entry->tensor.shape)));
    }
    if (entry != nullptr && !installing_cast(entry->tensor.dtype, tensor.dtype)) {
      const bool narrows = publishing_cast(entry->tensor.dtype, tensor.dtype).has_value();
      problems.push_back(
          fmt::format("'{}' is {} here, and is served as {}{}", tensor.name,
                      dtype_name(tensor.dtype), dtype_name(entry->tensor.dtype),
                      narrows ? "; declare the narrowing with serve_as on the trainer" : ""));
    }
    found.push_back(problems.size() == before ? entry : nullptr);
  }
  if (!unknown.empty()) {
    if (const std::vector<std::string> spare = undeclared_by({&sink}); !spare.empty()) {
      problems[unknown.front()] += "; published, but not declared here: " + name_a_few(spare);
    }
  }
  return found;
}

std::vector<Route> Catalog::routes_to(const Layout& sink, const std::string& who,
                                      std::size_t turn) const {
  std::vector<std::string> problems;
  const std::vector<const Entry*> entry_of = look_up(sink, problems);

  // Slabs that need the same pieces share a route, so that those travel once.
  struct Need {
    const Entry* entry;
    const Box* box;
    Rect window;
    std::vector<std::uint32_t> targets;
  };
  std::vector<Need> needs;
  std::map<std::pair<const Box*, decltype(order_of({}))>, std::size_t> need_by_window;
  for (std::uint32_t index = 0; index < sink.slabs.size(); ++index) {
    const Slab& slab = sink.slabs[index];
    const Entry* entry = entry_of[slab.tensor];
    if (entry == nullptr) continue;
    if (slab.storage != index) {
      const Entry* first = entry_of[sink.slabs[slab.storage].tensor];
      if (first != nullptr && !entry->tied_to(*first, slab.rect)) {
        problems.push_back(fmt::format(
            "'{}' and '{}' share memory here, and not on the trainer; untie them, or declare one",
            first->tensor.name, entry->tensor.name));
      }
      continue;
    }
    for (const Box* box : entry->boxes_touching(slab.rect)) {
      const Rect window = intersect(entry->tensor.grid().round_out(slab.rect), box->rect);
      const auto [at, is_new] = need_by_window.try_emplace({box, order_of(window)}, needs.size());
      if (is_new) needs.push_back({entry, box, window, {}});
      needs[at->second].targets.push_back(index);
    }
  }
  refuse_layout(who + " does not match the trainer", problems);

  std::vector<Route> routes;
  for (const Need& need : needs) {
    const std::vector<Holder>& holders = need.box->holders;
    for (const Rect& share : share_out({need.window, need.entry->tensor.grid()}, holders.size())) {
      const Holder& holder = holders[turn % holders.size()];
      if (holders.size() > 1) ++turn;
      routes.push_back({holder.source, holder.slab, share, need.entry->tensor.dtype, need.targets});
    }
  }
  std::stable_sort(routes.begin(), routes.end(),
                   [](const Route& a, const Route& b) { return a.source < b.source; });
  return routes;
}

std::vector<std::string> Catalog::undeclared_by(const std::vector<const Layout*>& ranks) const {
  std::unordered_set<std::string_view> declared;
  for (const Layout* rank : ranks) {
    for (const LogicalTensor& tensor : rank->tensors) declared.insert(tensor.name);
  }
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    if (!declared.contains(entry.tensor.name)) names.push_back(entry.tensor.name);
  }
  return names;
}

}  // namespace weightwire
