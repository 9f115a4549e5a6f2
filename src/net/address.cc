#include "net/address.h"

#include <charconv>

#include "base/failure.h"

namespace weightwire::net {

Address Address::parse(std::string_view text) {
  std::string_view rest = text;
  constexpr std::string_view kBlank = " \t\r\n";  // as left by reading an address from a file
  rest.remove_prefix(std::min(rest.find_first_not_of(kBlank), rest.size()));
  rest = rest.substr(0, rest.find_last_not_of(kBlank) + 1);
  if (rest.starts_with("tcp://")) rest.remove_prefix(6);

  const std::size_t colon = rest.rfind(':');
  std::string_view host = rest.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  Address address{std::string(host)};
  const char* end = rest.data() + rest.size();
  if (colon != std::string_view::npos && !host.empty() &&
      (bracketed || host.find(':') == std::string_view::npos)) {
    const auto [stop, error] = std::from_chars(rest.data() + colon + 1, end, address.port);
    if (error == std::errc() && stop == end) return address;
  }
  fail<UsageError>("'{}' is not an address; write it like 127.0.0.1:43127 or [::1]:43127", text);
}

std::string Address::text() const {
  if (host.find(':') != std::string::npos) return fmt::format("[{}]:{}", host, port);
  return fmt::format("{}:{}", host, port);
}

}  // namespace weightwire::net
