#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "base/units.h"

namespace weightwire::bench {

/// docs/bench.md describes each.
struct Options {
  /// Empty for the built-in model.
  std::string model;
  std::size_t size = 256 * kMiB;
  /// Empty for AdamW.
  std::optional<double> density;
  double learning_rate = 1e-6;
  int trainers = 1;
  int engines = 1;
  int replicas = 1;
  /// "cpu", "cuda", or empty to take a GPU if there is one.
  std::string device;
  std::string transport = "auto";
  std::string codec = "fast";
  int steps = 10;
  int threads = 0;
  std::string address = "127.0.0.1:0";
};

}  // namespace weightwire::bench
