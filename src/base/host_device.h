// For the code that CPU and CUDA kernels share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define WW_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define WW_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace weightwire {

template <class T>
WW_HOST_DEVICE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
WW_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

/// `alignment` is a power of two.
template <class T>
WW_HOST_DEVICE constexpr T align_up(T value, std::uint32_t alignment) {
  return (value + (alignment - 1)) & ~static_cast<T>(alignment - 1);
}

WW_HOST_DEVICE bool is_aligned(const void* at, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(at) % alignment == 0;
}

WW_HOST_DEVICE std::uint32_t count_bits(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

/// `word` is not zero.
WW_HOST_DEVICE std::uint32_t lowest_bit(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  return __ffs(word) - 1;
#else
  return __builtin_ctz(word);
#endif
}

/// The smallest n with 2^n >= value, for value >= 1.
WW_HOST_DEVICE std::uint32_t ceil_log2(std::uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value - 1);
#else
  return value <= 1 ? 0 : 32 - __builtin_clz(value - 1);
#endif
}

/// Callers' tensors may sit at any address. A GPU faults on a misaligned access, and turns a plain
/// memcpy into byte moves, so it tests first. Without `volatile`, nvcc merges the two ways.
template <class T>
WW_HOST_DEVICE T load(const std::byte* from) {
#ifdef __CUDA_ARCH__
  if (is_aligned(from, sizeof(T))) return *reinterpret_cast<const volatile T*>(from);
#endif
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
WW_HOST_DEVICE void store(std::byte* to, T value) {
#ifdef __CUDA_ARCH__
  if (is_aligned(to, sizeof(T))) {
    *reinterpret_cast<volatile T*>(to) = value;
    return;
  }
#endif
  memcpy(to, &value, sizeof(T));
}

/// SplitMix64's finaliser: a bijection in which every input bit reaches every output bit.
WW_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace weightwire
