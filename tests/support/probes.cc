// The linker sends calls of recv and operator new here: see --wrap in CMakeLists.txt.
#include "support/probes.h"

#include <sys/types.h>

#include <cstddef>

namespace weightwire::test {

std::atomic<int> reads_to_corrupt = 0;

namespace {
thread_local std::uint64_t allocated = 0;
}  // namespace

std::uint64_t allocations() { return allocated; }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {

ssize_t __real_recv(int socket, void* buffer, std::size_t bytes, int flags);
void* __real__Znwm(std::size_t bytes);

ssize_t __wrap_recv(int socket, void* buffer, std::size_t bytes, int flags) {
  constexpr ssize_t kLargerThanMessages = 4096;
  const ssize_t count = __real_recv(socket, buffer, bytes, flags);
  if (count > kLargerThanMessages && reads_to_corrupt > 0) {
    --reads_to_corrupt;
    static_cast<std::byte*>(buffer)[count / 2] ^= std::byte{0x10};
  }
  return count;
}

// libstdc++ counts an exception's owners in code that ThreadSanitizer cannot see.
__attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "race:exception_ptr::_M_release\n";
}

void* __wrap__Znwm(std::size_t bytes) {
  ++allocated;
  return __real__Znwm(bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace weightwire::test
