#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace weightwire::net {

struct Address {
  std::string host;
  std::uint16_t port = 0;

  /// Reads "host:port" or "[::1]:port". Throws UsageError.
  static Address parse(std::string_view text);
  [[nodiscard]] std::string text() const;
};

}  // namespace weightwire::net
