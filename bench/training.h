#pragma once

#include "rank.h"

namespace weightwire::bench {

/// Fills a trainer rank's weights, and changes them step by step: with AdamW on float32 masters,
/// or by a uniform share.
class Training {
 public:
  /// Includes AdamW's warm-up.
  Training(const Rank& rank, int rank_number);

  void step();

 private:
  void load(const Share& share);
  [[nodiscard]] std::uint32_t next_seed();

  const Rank& rank_;
  std::uint64_t elements_;
  std::uint64_t seeds_;
  int steps_ = 0;
  Buffer masters_;
  Buffer momentum_;
  Buffer variance_;
};

}  // namespace weightwire::bench
