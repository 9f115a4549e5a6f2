#include "layout/scales.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/failure.h"

namespace weightwire {
namespace {

std::pair<std::int64_t, std::int64_t> corner(const Rect& rect) { return {rect.row, rect.col}; }

/// What a rank declares of one tensor.
struct Holding {
  const LogicalTensor* tensor = nullptr;
  /// In the order of their corners.
  std::vector<Rect> rects;

  [[nodiscard]] std::set<std::int64_t> experts() const {
    std::set<std::int64_t> all;
    if (!tensor->experts) return all;
    for (const Rect& rect : rects) {
      const std::int64_t last = tensor->expert_at(rect.row_end() - 1, rect.col_end() - 1);
      for (std::int64_t each = tensor->expert_at(rect.row, rect.col); each <= last; ++each) {
        all.insert(each);
      }
    }
    return all;
  }

  [[nodiscard]] std::optional<Rect> first_gap_in(const Rect& wanted) const {
    std::vector<Rect> gaps = {wanted};
    // The search begins at the likeliest one, so that many views do not cost their square.
    const std::size_t after =
        std::ranges::upper_bound(rects, corner(wanted), {}, corner) - rects.begin();
    for (std::size_t i = 0; i < rects.size(); ++i) {
      const Rect& rect = rects[(after + rects.size() - 1 + i) % rects.size()];
      if (!intersect(rect, wanted).empty()) subtract(gaps, rect);
      if (gaps.empty()) return std::nullopt;
    }
    return gaps.front();
  }
};

/// One dimension of a matrix, in groups that share a scale. Their size is read from their count,
/// which may allow two: 192 rows in two groups are 128 and 64, or 96 and 96.
struct Groups {
  std::int64_t count = 1;
  std::int64_t smallest = 1;
  std::int64_t largest = 1;

  static std::optional<Groups> of(std::int64_t extent, std::int64_t count) {
    constexpr std::int64_t kLargestBlock = 128;
    if (count == 1) return Groups{1, extent, extent};
    for (std::int64_t size = 1; size <= kLargestBlock; size *= 2) {
      if ((extent + size - 1) / size != count) continue;
      return Groups{count, extent % count == 0 ? extent / count : size, size};
    }
    return std::nullopt;
  }

  /// The first and last group that elements [begin, end) have under either reading.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> touched_by(std::int64_t begin,
                                                                 std::int64_t end) const {
    return {begin / smallest, (end - 1) / largest};
  }
};

// Only if the shapes tell which scale a value has: one for each matrix, or a grid of them.
std::optional<Rect> first_missing_scales(const Holding& values, const Holding& scales) {
  const Shape& shape = values.tensor->shape;
  Shape grid = scales.tensor->shape;
  if (shape.size() < 2 || shape.back() == 1) return std::nullopt;
  const std::size_t stacked = shape.size() - 2;
  if (grid.size() == stacked) grid.resize(shape.size(), 1);
  if (grid.size() != shape.size() || !std::equal(shape.begin(), shape.end() - 2, grid.begin())) {
    return std::nullopt;
  }
  const std::int64_t height = shape[stacked];
  const std::optional<Groups> down = Groups::of(height, grid[stacked]);
  const std::optional<Groups> across = Groups::of(shape.back(), grid.back());
  if (!down || !across) return std::nullopt;

  const std::int64_t width = scales.tensor->matrix().cols;
  for (const Rect& rect : values.rects) {
    const auto [left, right] = across->touched_by(rect.col, rect.col_end());
    // A matrix at a time, whose scales are then a rectangle too.
    for (std::int64_t matrix = rect.row / height; matrix * height < rect.row_end(); ++matrix) {
      const auto [top, bottom] =
          down->touched_by(std::max<std::int64_t>(rect.row - matrix * height, 0),
                           std::min(rect.row_end() - matrix * height, height));
      if (left > right || top > bottom) continue;
      const std::int64_t first = (matrix * down->count + top) * across->count + left;
      const std::int64_t last = (matrix * down->count + bottom) * across->count + right;
      const Rect wanted{first / width, first % width, last / width - first / width + 1,
                        last % width - first % width + 1};
      if (const std::optional<Rect> gap = scales.first_gap_in(wanted)) return gap;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> usual_scale_names(const std::string& values) {
  // DeepSeek-V4's and MLX's, ComfyUI's, compressed-tensors' and GPT-OSS's.
  static constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kEndings = {
      {{".weight", ".scale"},
       {".weight", ".scales"},
       {".weight", ".scale_weight"},
       {"weight_packed", "weight_scale"},
       {"_blocks", "_scales"}}};
  std::vector<std::string> names = {values + "_scale_inv", values + "_scale"};
  for (const auto& [ending, replacement] : kEndings) {
    if (!values.ends_with(ending)) continue;
    names.push_back(values.substr(0, values.size() - ending.size()).append(replacement));
  }
  return names;
}

void refuse_unscaled_fp8(const std::vector<LogicalTensor>& published) {
  std::unordered_set<std::string_view> scales;
  for (const LogicalTensor& tensor : published) scales.insert(tensor.scale_name);
  std::vector<std::string> unscaled;
  for (const LogicalTensor& tensor : published) {
    // e8m0 has no mantissa, and is only ever a scale.
    if (tensor.dtype >= DType::kFloat8E4M3FN && tensor.dtype <= DType::kFloat8E5M2FNUZ &&
        !tensor.matrix().empty() && tensor.scale_name.empty() && !scales.contains(tensor.name)) {
      unscaled.push_back(tensor.name);
    }
  }
  if (unscaled.empty()) return;
  fail<LayoutError>(
      {.cause = fmt::format("FP8 values are published without scales: {}", name_a_few(unscaled)),
       .remedy = "publish those under the name plus '_scale' or '_scale_inv', give a scale_name, "
                 "or set allow_unscaled_fp8 (--allow-unscaled-fp8) on rank 0"});
}

void check_scales(const Layout& sink, std::span<const LogicalTensor* const> published,
                  std::vector<std::string>& problems) {
  if (std::ranges::all_of(published, [](const auto* each) { return each->scale_name.empty(); })) {
    return;
  }
  std::unordered_map<std::string_view, Holding> held;
  for (const Slab& slab : sink.slabs) {
    Holding& holding = held[published[slab.tensor]->name];
    holding.tensor = published[slab.tensor];
    holding.rects.push_back(slab.rect);
  }
  for (auto& [name, holding] : held) std::ranges::sort(holding.rects, {}, corner);
  for (const LogicalTensor* tensor : published) {
    const auto values = held.find(tensor->name);
    if (tensor->scale_name.empty() || values == held.end()) continue;
    const auto scales = held.find(tensor->scale_name);
    std::string which;
    if (scales != held.end()) {
      const Holding& own = scales->second;
      if (own.tensor->experts && !std::ranges::includes(own.experts(), values->second.experts())) {
        which = ", for the same experts";
      } else if (const std::optional<Rect> gap = first_missing_scales(values->second, own)) {
        which = " at " + own.tensor->describe(*gap);
      } else {
        continue;
      }
    }
    problems.push_back(fmt::format("'{}' is declared without its scales; also declare '{}'{}",
                                   tensor->name, tensor->scale_name, which));
  }
}

}  // namespace weightwire
