#include "training.h"

#include <algorithm>
#include <bit>

namespace weightwire::bench {
namespace {

constexpr int kWarmUpSteps = 20;

float float_at(const std::byte* elements, std::size_t index, DType dtype) {
  if (dtype == DType::kFloat32) return load<float>(elements + 4 * index);
  const std::uint32_t bits = load<std::uint16_t>(elements + 2 * index);
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(bits << 16);
  // Moved into a float32's fields, a float16 is off by the difference of their biases.
  const bool finite = (bits & 0x7c00) != 0x7c00;
  const float size = finite ? std::bit_cast<float>((bits & 0x7fff) << 13) * 0x1p112F : INFINITY;
  return (bits & 0x8000) != 0 ? -size : size;
}

}  // namespace

Training::Training(const Rank& rank, int rank_number)
    : rank_(rank),
      elements_(rank.arena.trained_bytes / 2),
      seeds_(static_cast<std::uint64_t>(rank_number) << 32) {
  const Options& options = rank.setting.options;
  if (!options.density) {
    for (Buffer* state : {&masters_, &momentum_, &variance_}) {
      *state = rank.backend->allocate(elements_ * sizeof(float));
    }
  }
  if (options.model.empty()) {
    rank.compute->for_each(
        elements_, Initialise{masters_.as<float>(), rank.weights.as<std::uint16_t>(), next_seed()});
  } else {
    for (const Share& share : rank.arena.shares) load(share);
  }
  for (int i = 0; i < kWarmUpSteps && !options.density; ++i) step();
}

std::uint32_t Training::next_seed() { return mix(++seeds_); }

void Training::load(const Share& share) {
  const StoredTensor& stored = share.of->stored.value();
  const std::size_t served_size = dtype_size(share.of->tensor.dtype);
  const std::size_t stored_size = dtype_size(stored.tensor.dtype);
  const std::size_t count = share.bytes() / served_size;
  std::vector<std::byte> bytes(count * stored_size);
  read_tensor(stored, share.first_byte / served_size * stored_size, bytes);
  std::byte* weights = rank_.weights.data() + share.arena_offset;
  if (!share.of->trained()) return rank_.backend->copy(weights, bytes.data(), bytes.size());

  std::vector<float> masters(count);
  std::vector<std::uint16_t> served(count);
  for (std::size_t i = 0; i < count; ++i) {
    masters[i] = float_at(bytes.data(), i, stored.tensor.dtype);
    served[i] = round_to_bfloat16(masters[i]);
  }
  rank_.backend->copy(weights, served.data(), share.bytes());
  if (masters_.size() != 0) {
    rank_.backend->copy(masters_.data() + 2 * share.arena_offset, masters.data(),
                        2 * share.bytes());
  }
}

void Training::step() {
  const Options& options = rank_.setting.options;
  auto* weights = rank_.weights.as<std::uint16_t>();
  ++steps_;
  if (options.density) {
    rank_.compute->for_each(
        elements_,
        Nudge{weights, next_seed(), static_cast<std::uint32_t>(*options.density * 0x1p31)});
    return;
  }
  const auto unbias = [this](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, steps_)));
  };
  rank_.compute->for_each(
      elements_,
      AdamW{masters_.as<float>(), momentum_.as<float>(), variance_.as<float>(), weights,
            next_seed(), static_cast<float>(options.learning_rate), unbias(0.9), unbias(0.999)});
}

}  // namespace weightwire::bench
