// TCP connections on an EventLoop, under the rules at the top of event_loop.h.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <system_error>

#include "net/address.h"
#include "net/event_loop.h"

namespace weightwire::net {

/// Move-only. One read and one write may be under way. Destroying it closes the connection, and
/// ends all use of their buffers.
class Socket {
 public:
  using Done = std::function<void(std::error_code)>;
  struct Impl;

  Socket() = default;
  explicit Socket(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  Socket(Socket&&) = default;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket() { close(); }

  explicit operator bool() const { return impl_ != nullptr; }
  [[nodiscard]] EventLoop& loop() const;
  [[nodiscard]] Address local() const;
  [[nodiscard]] Address peer() const;

  /// Both finish the whole buffer, or fail.
  void read(std::span<std::byte> into, Done done);
  void write(std::span<const std::byte> head, std::span<const std::byte> body, Done done);
  /// The peer reads the end of the stream. Reading goes on.
  void shutdown_send();
  void close() noexcept;

 private:
  std::shared_ptr<Impl> impl_;
};

/// Whether the peer's kernel said that the connection is over, as opposed to saying nothing.
bool closed_by_peer(std::error_code error);
std::string describe(std::error_code error);

class Listener {
 public:
  /// Binds to loopback alone. Throws ConnectionError.
  Listener(EventLoop& loop, const Address& address, std::function<void(Socket)> on_accept);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  [[nodiscard]] Address address() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// One attempt to connect.
class Dialer {
 public:
  /// Gets an open socket, or an empty one and the reason.
  using Done = std::function<void(Socket, const std::string& error)>;

  Dialer(EventLoop& loop, const Address& address, Seconds timeout, Done done);
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;
  ~Dialer();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace weightwire::net
