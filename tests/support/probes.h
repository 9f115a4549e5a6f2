// Watches and disturbs the library from inside the test's process.
#pragma once

#include <atomic>
#include <cstdint>

namespace weightwire::test {

/// How many of the next large reads from a socket get one bit flipped.
extern std::atomic<int> reads_to_corrupt;

/// The calling thread's calls of operator new so far, from the library's code or the test's.
std::uint64_t allocations();

}  // namespace weightwire::test
