// Highway compiles this file once for each instruction set, and picks one at run time.
#include "cpu/strip.h"

#include <algorithm>
#include <cstring>

#include "delta/cast.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/strip.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace weightwire::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::uint32_t kGroup = 64;  // elements to a word of the bitmap
constexpr std::size_t kLine = 64;

// F16C rounds as float32_to_float16 does. Highway's stand-in for it elsewhere truncates.
template <class Caster>
constexpr bool kHasVectorCast = Caster::kCast != Cast::kFloat32ToFloat16 || HWY_TARGET <= HWY_AVX2;

template <class Caster>
using Stored = hn::CappedTag<typename Caster::From, kGroup>;
template <class Caster>
using Served = hn::Rebind<typename Caster::To, Stored<Caster>>;

template <class Caster>
HWY_INLINE hn::Vec<Served<Caster>> load_served(const std::byte* at) {
  const Stored<Caster> d;
  const auto bits = hn::LoadU(d, reinterpret_cast<const typename Caster::From*>(at));
  if constexpr (kIsCopy<Caster>) {
    return bits;
  } else if constexpr (Caster::kCast == Cast::kFloat32ToBFloat16) {
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
    const auto rounded = hn::Add(hn::Add(bits, hn::Set(d, 0x7fff)), odd);
    const auto is_nan = hn::Gt(hn::And(bits, hn::Set(d, 0x7fffffff)), hn::Set(d, 0x7f800000));
    const auto wide = hn::IfThenElse(is_nan, hn::Or(bits, hn::Set(d, 0x400000)), rounded);
    return hn::TruncateTo(Served<Caster>(), hn::ShiftRight<16>(wide));
  } else {
    const auto values = hn::BitCast(hn::Rebind<float, Stored<Caster>>(), bits);
    return hn::BitCast(Served<Caster>(),
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, Stored<Caster>>(), values));
  }
}

// Contiguous elements, and the memory that will be read a little later.
struct Row {
  const std::byte* now;
  std::byte* was;
  const std::byte* now_ahead;
  const std::byte* was_ahead;
  std::uint32_t elements;
};

template <class Caster>
HWY_INLINE bool update_element(const std::byte* now, std::byte* was, const NonFiniteTest& test,
                               bool& nonfinite) {
  using To = typename Caster::To;
  const To bits = Caster::apply(load<typename Caster::From>(now));
  nonfinite |= test.matches(bits);
  if (bits == load<To>(was)) return false;
  store(was, bits);
  return true;
}

// The row's bits go to consecutive bitmaps, 2^word_shift words to each, from `first_word` on.
template <class Caster>
bool compare_row(const Row row, const NonFiniteTest test, Bitmap* changed, std::uint32_t first_word,
                 std::uint32_t word_shift) {
  using From = typename Caster::From;
  using To = typename Caster::To;
  const auto word_of = [&](std::uint32_t group) -> std::uint64_t& {
    return changed[group >> word_shift][first_word + (group & ((1U << word_shift) - 1))];
  };
  const Served<Caster> d;
  const std::size_t lanes = hn::Lanes(d);
  const auto mask = hn::Set(d, static_cast<To>(test.mask));
  const auto pattern = hn::Set(d, static_cast<To>(test.pattern));
  auto found = hn::FirstN(d, 0);
  HWY_ALIGN To unused[kGroup];

  const std::uint32_t groups = row.elements / kGroup;
  for (std::size_t group = 0; group < groups; ++group) {
    for (std::size_t at = 0; at < kGroup * sizeof(From); at += kLine) {
      __builtin_prefetch(row.now_ahead + group * kGroup * sizeof(From) + at);
    }
    for (std::size_t at = 0; at < kGroup * sizeof(To); at += kLine) {
      __builtin_prefetch(row.was_ahead + group * kGroup * sizeof(To) + at);
    }
    std::uint64_t word = 0;
    for (std::size_t lane = 0; lane < kGroup; lane += lanes) {
      const std::size_t element = group * kGroup + lane;
      const auto now = load_served<Caster>(row.now + element * sizeof(From));
      To* was = reinterpret_cast<To*>(row.was) + element;
      std::uint8_t differ[8] = {};
      hn::StoreMaskBits(d, hn::Ne(now, hn::LoadU(d, was)), differ);
      std::uint64_t bits = 0;
      std::memcpy(&bits, differ, (lanes + 7) / 8);
      // No branch, which would be mispredicted, and no write to an unchanged line.
      hn::StoreU(now, d, __builtin_expect_with_probability(bits != 0, 1, 0.5) ? was : unused);
      word |= bits << lane;
      found = hn::Or(found, hn::Eq(hn::And(now, mask), pattern));
    }
    word_of(group) = word;
  }

  bool nonfinite = !hn::AllFalse(d, found);
  for (std::uint32_t i = groups * kGroup; i < row.elements; ++i) {
    const bool differs = update_element<Caster>(row.now + i * sizeof(From),
                                                row.was + i * sizeof(To), test, nonfinite);
    word_of(groups) |= std::uint64_t{differs} << (i % kGroup);
  }
  return nonfinite;
}

template <class Caster>
bool compare_narrow_piece(const Strip& strip, Bitmap& changed) {
  const Piece& piece = strip.first;
  bool nonfinite = false;
  for (std::uint32_t row = 0; row < piece.rows; ++row) {
    for (std::uint32_t col = 0; col < piece.cols; ++col) {
      const bool differs =
          update_element<Caster>(strip.weights.at(row, col), strip.baseline.at(row, col),
                                 strip.slab->nonfinite, nonfinite);
      const std::uint32_t position = (row << piece.shift) + col;
      changed[position / kGroup] |= std::uint64_t{differs} << (position % kGroup);
    }
  }
  return nonfinite;
}

template <class Caster>
bool compare_rows(const Strip& strip, const Strip& next, std::uint32_t rows, std::uint32_t width,
                  std::uint32_t word_shift, StripScratch& scratch) {
  using From = typename Caster::From;
  using To = typename Caster::To;
  constexpr std::uint32_t kElementsAhead = 2048;
  const std::uint32_t rows_ahead = std::min(rows, (kElementsAhead + width - 1) / width);
  const NonFiniteTest& test = strip.slab->nonfinite;
  bool nonfinite = false;
  for (std::uint32_t r = 0; r < rows; ++r) {
    const Strip& later = r + rows_ahead < rows ? strip : next;
    const std::uint32_t later_row = (r + rows_ahead) % rows;
    Row row{strip.weights.at(r, 0), strip.baseline.at(r, 0), later.weights.at(later_row, 0),
            later.baseline.at(later_row, 0), width};
    if constexpr (kHasVectorCast<Caster>) {
      if (strip.weights.col_stride == sizeof(From)) {
        nonfinite |=
            compare_row<Caster>(row, test, scratch.changed.data(), r << word_shift, word_shift);
        continue;
      }
    }
    for (std::uint32_t col = 0; col < width; ++col) {
      store(&scratch.row[col * sizeof(To)], Caster::apply(load<From>(strip.weights.at(r, col))));
    }
    row.now = row.now_ahead = scratch.row.data();
    nonfinite |=
        compare_row<CopyBits<To>>(row, test, scratch.changed.data(), r << word_shift, word_shift);
  }
  return nonfinite;
}

template <class Caster>
bool compare(const Strip& strip, const Strip& next, StripScratch& scratch) {
  const Piece& piece = strip.first;
  if (!piece.gapless() || piece.cols < kGroup) scratch.changed[0].fill(0);
  if (1U << piece.shift >= kGroup) {
    return compare_rows<Caster>(strip, next, piece.rows, strip.pieces * piece.cols, piece.shift - 6,
                                scratch);
  }
  const auto is_one_run = [&](const View& view) {
    return view.row_stride == view.col_stride * piece.cols;
  };
  if (piece.gapless() && is_one_run(strip.weights) && is_one_run(strip.baseline)) {
    return compare_rows<Caster>(strip, next, 1, piece.elements(), 6, scratch);
  }
  return compare_narrow_piece<Caster>(strip, scratch.changed[0]);
}

std::uint32_t words_of(const Piece& piece) { return (piece.span() + kGroup - 1) / kGroup; }

// Lists the set bits. Most words have at most three, so three are taken without a branch.
HWY_INLINE void list_positions(const Piece& piece, const Bitmap& changed, std::uint16_t* list) {
  constexpr std::uint64_t kNeverZero = std::uint64_t{1} << 63;
  for (std::uint32_t i = 0; i < words_of(piece); ++i) {
    std::uint64_t word = changed[i];
    std::uint16_t* next = list + __builtin_popcountll(word);
    for (int taken = 0; taken < 3; ++taken, word &= word - 1) {
      *list++ = i * kGroup + __builtin_ctzll(word | kNeverZero);
    }
    for (; word != 0; word &= word - 1) *list++ = i * kGroup + __builtin_ctzll(word);
    list = next;
  }
}

template <class Bits>
void encode(const Piece piece, const Bitmap& changed, const Record record, const View baseline,
            std::byte* to) {
  std::uint16_t positions[kTileElements + 3];
  list_positions(piece, changed, positions);
  store(to + record.bytes() - 4, std::uint32_t{0});
  if (record.form == Form::kBitmap) {
    store(to + record.index_at - 4, std::uint32_t{0});
    std::memcpy(to + record.index_at, changed.data(), record.used_bytes - record.index_at);
  }
  for (std::uint32_t i = 0; i < record.count; ++i) {
    const std::byte* row = baseline.data + piece.row_of(positions[i]) * baseline.row_stride;
    store(to + i * sizeof(Bits), load<Bits>(row + piece.col_of(positions[i]) * sizeof(Bits)));
  }
  if (record.form == Form::kBitmap) return;

  std::uint64_t high_bits[kTileElements / 64 + 1];
  const std::uint32_t high_bytes = record.used_bytes - record.high_bits_at();
  std::fill_n(high_bits, (high_bytes + 7) / 8, 0);
  std::uint64_t word = 0;
  std::uint32_t word_index = 0;
  for (std::uint32_t i = 0; i < record.count; ++i) {
    to[record.index_at + i] = static_cast<std::byte>(positions[i]);
    const std::uint32_t bit = i + positions[i] / 256;
    word = (bit / 64 == word_index ? word : 0) | std::uint64_t{1} << (bit % 64);
    word_index = bit / 64;
    high_bits[word_index] = word;
  }
  std::memcpy(to + record.high_bits_at(), high_bits, high_bytes);
}

}  // namespace

bool compare_any(const Strip& strip, const Strip& next, StripScratch& scratch) {
  bool nonfinite = false;
  visit_cast<Direction::kPublishing>(strip.slab->cast, [&]<class Caster>(Caster) {
    nonfinite = compare<Caster>(strip, next, scratch);
  });
  return nonfinite;
}

std::uint32_t count_any(const Piece& piece, const Bitmap& changed) {
  std::uint32_t count = 0;
  for (std::uint32_t i = 0; i < words_of(piece); ++i) count += __builtin_popcountll(changed[i]);
  return count;
}

void encode_any(const Piece& piece, const Bitmap& changed, const Record& record,
                const View& baseline, std::byte* to) {
  switch (baseline.col_stride) {
    case 1: return encode<std::uint8_t>(piece, changed, record, baseline, to);
    case 2: return encode<std::uint16_t>(piece, changed, record, baseline, to);
    case 4: return encode<std::uint32_t>(piece, changed, record, baseline, to);
    default: return encode<std::uint64_t>(piece, changed, record, baseline, to);
  }
}

}  // namespace weightwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace weightwire::cpu {

HWY_EXPORT(compare_any);
HWY_EXPORT(count_any);
HWY_EXPORT(encode_any);

bool compare_strip(const Strip& strip, const Strip& next, StripScratch& scratch) {
  return HWY_DYNAMIC_DISPATCH(compare_any)(strip, next, scratch);
}

std::uint32_t count_changes(const Piece& piece, const Bitmap& changed) {
  return HWY_DYNAMIC_DISPATCH(count_any)(piece, changed);
}

void encode_sparse(const Piece& piece, const Bitmap& changed, const Record& record,
                   const View& baseline, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(encode_any)(piece, changed, record, baseline, to);
}

}  // namespace weightwire::cpu
#endif
