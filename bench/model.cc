#include "model.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/failure.h"
#include "base/host_device.h"

namespace weightwire::bench {
namespace {

std::size_t product(Shape::const_iterator first, Shape::const_iterator last) {
  return std::accumulate(first, last, std::size_t{1}, std::multiplies<>());
}

// Megatron's rule: a projection back into the residual stream is cut by columns, and any other
// matrix by rows.
std::optional<std::size_t> engine_cut_of(const LogicalTensor& tensor) {
  if (tensor.shape.size() < 2) return std::nullopt;
  for (const char* part : {"o_proj", "down_proj", "out_proj", "dense_4h_to_h"}) {
    if (tensor.name.find(part) != std::string::npos) return tensor.shape.size() - 1;
  }
  return 0;
}

Share cut(const ModelTensor& whole, std::optional<std::size_t> dimension, int rank,
          int world_size) {
  const Shape& shape = whole.tensor.shape;
  Share share{&whole, shape, Shape(shape.size())};
  share.run_bytes = product(shape.begin(), shape.end()) * dtype_size(whole.tensor.dtype);
  if (!dimension || shape.empty()) return share;
  const std::size_t d = *dimension;
  const auto at = shape.begin() + static_cast<std::ptrdiff_t>(d);
  const std::int64_t each = (shape[d] + world_size - 1) / world_size;
  share.offset[d] = std::min(each * rank, shape[d]);
  share.shape[d] = std::min(each, shape[d] - share.offset[d]);
  const std::size_t slice_bytes = product(at + 1, shape.end()) * dtype_size(whole.tensor.dtype);
  share.runs = product(shape.begin(), at);
  share.run_bytes = share.shape[d] * slice_bytes;
  share.run_stride = shape[d] * slice_bytes;
  share.first_byte = share.offset[d] * slice_bytes;
  return share;
}

Arena lay_out(std::vector<Share> shares) {
  Arena arena{std::move(shares)};
  for (const bool trained : {true, false}) {
    for (Share& share : arena.shares) {
      if (share.of->trained() != trained) continue;
      share.arena_offset = arena.bytes;
      arena.bytes += align_up(share.bytes(), 64);
    }
    if (trained) arena.trained_bytes = arena.bytes;
  }
  return arena;
}

}  // namespace

Model::Model(const Options& options) {
  options.model.empty() ? make_llama(options.size) : read_checkpoint(options.model);
  for (ModelTensor& each : tensors_) {
    const std::uint64_t elements = each.tensor.matrix().elements();
    each.engine_cut = engine_cut_of(each.tensor);
    each.mirror_offset = bytes_;
    bytes_ += elements * dtype_size(each.tensor.dtype);
    elements_ += elements;
  }
}

void Model::add(std::string name, Shape shape) {
  tensors_.push_back({{std::move(name), std::move(shape), DType::kBFloat16}});
}

void Model::make_llama(std::size_t bytes) {
  constexpr std::size_t kSmallest = 256 * kKiB;
  constexpr std::size_t kLargest = 4096 * kGiB;
  if (bytes < kSmallest || bytes > kLargest) {
    fail<UsageError>("--size is {}; give {} to {}, with a unit, such as 1GiB", format_size(bytes),
                     format_size(kSmallest), format_size(kLargest));
  }
  const auto elements = static_cast<std::int64_t>(bytes / 2);
  // Llama 3's proportions: a quarter as many keys as queries, and an MLP 3.5 times as wide.
  const auto layer_elements = [](std::int64_t hidden) { return 13 * hidden * hidden + 2 * hidden; };
  std::int64_t hidden = 64;
  while (hidden < 4096 && 8 * layer_elements(2 * hidden) <= elements) hidden *= 2;
  const std::int64_t layers = elements * 9 / 10 / layer_elements(hidden);
  add("model.embed_tokens.weight",
      {(elements - layers * layer_elements(hidden)) / hidden - 1, hidden});
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const auto add_part = [&](const char* part, Shape shape) {
      add(fmt::format("model.layers.{}.{}.weight", layer, part), std::move(shape));
    };
    add_part("input_layernorm", {hidden});
    add_part("self_attn.q_proj", {hidden, hidden});
    add_part("self_attn.k_proj", {hidden / 4, hidden});
    add_part("self_attn.v_proj", {hidden / 4, hidden});
    add_part("self_attn.o_proj", {hidden, hidden});
    add_part("post_attention_layernorm", {hidden});
    add_part("mlp.gate_proj", {hidden * 7 / 2, hidden});
    add_part("mlp.up_proj", {hidden * 7 / 2, hidden});
    add_part("mlp.down_proj", {hidden, hidden * 7 / 2});
  }
  add("model.norm.weight", {hidden});
}

void Model::read_checkpoint(const std::string& path) {
  for (const StoredTensor& stored : list_checkpoint(path)) {
    ModelTensor& added =
        tensors_.emplace_back(ModelTensor{.tensor = stored.tensor, .stored = stored});
    if (stored.tensor.dtype == DType::kFloat32 || stored.tensor.dtype == DType::kFloat16) {
      added.tensor.dtype = DType::kBFloat16;
    }
  }
  const auto has_weights = [](const ModelTensor& each) {
    return each.trained() && !each.tensor.matrix().empty();
  };
  if (std::none_of(tensors_.begin(), tensors_.end(), has_weights)) {
    fail<CheckpointError>("{} has no float32, float16 or bfloat16 weights to train", path);
  }
}

Arena Model::trainer_arena(int rank, int world_size) const {
  std::vector<Share> shares;
  for (const ModelTensor& each : tensors_) {
    if (rank == 0 || !each.tensor.shape.empty()) shares.push_back(cut(each, 0, rank, world_size));
  }
  return lay_out(std::move(shares));
}

Arena Model::engine_arena(int rank, int world_size) const {
  std::vector<Share> shares;
  shares.reserve(tensors_.size());
  for (const ModelTensor& each : tensors_) {
    shares.push_back(cut(each, each.engine_cut, rank, world_size));
  }
  return lay_out(std::move(shares));
}

}  // namespace weightwire::bench
