// What the trainer's ranks hold together, and which of them sends what to an engine rank.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "layout/layout.h"

namespace weightwire {

/// Whole pieces of one trainer slab, and the engine slabs that they touch.
struct Route {
  std::uint32_t source = 0;
  std::uint32_t source_slab = 0;
  Rect window;
  DType served = DType::kBFloat16;
  std::vector<std::uint32_t> targets;

  friend bool operator==(const Route&, const Route&) = default;
};

class Catalog {
 public:
  /// One layout for each trainer rank. Throws a LayoutError that lists every disagreement, hole
  /// and partial overlap.
  explicit Catalog(const std::vector<Layout>& sources);

  /// The routes that fill `sink`, sorted by source. Ranks that hold the same box share its routes;
  /// `turn` varies which of them takes the small ones. Throws a LayoutError, headed by `who`, that
  /// lists every mismatch.
  [[nodiscard]] std::vector<Route> routes_to(const Layout& sink, const std::string& who,
                                             std::size_t turn = 0) const;

  /// The published tensors that none of `ranks` declares.
  [[nodiscard]] std::vector<std::string> undeclared_by(
      const std::vector<const Layout*>& ranks) const;

 private:
  struct Holder {
    std::uint32_t source;
    std::uint32_t slab;
    std::uint32_t storage;
  };
  struct Box {
    Rect rect;
    std::vector<Holder> holders;
    /// The last row that this box or an earlier one reaches, for binary search.
    std::int64_t reach = 0;
  };
  struct Entry {
    LogicalTensor tensor;
    std::uint32_t first_source = 0;
    /// Distinct, and sorted by row and column.
    std::vector<Box> boxes = {};

    void merge_boxes();
    void check_cover(std::vector<std::string>& problems) const;
    [[nodiscard]] std::vector<const Box*> boxes_touching(const Rect& rect) const;
    [[nodiscard]] bool tied_to(const Entry& other, const Rect& rect) const;
  };

  [[nodiscard]] std::vector<const Entry*> look_up(const Layout& sink,
                                                  std::vector<std::string>& problems) const;

  std::vector<Entry> entries_;
  std::unordered_map<std::string, std::size_t> entry_by_name_;
};

}  // namespace weightwire
