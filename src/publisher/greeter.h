#pragma once

#include <functional>
#include <list>
#include <string>

#include "net/socket.h"
#include "protocol/messages.h"

namespace weightwire {

/// Listens, reads each caller's Hello, and hands on those of this protocol and run.
class Greeter {
 public:
  /// Takes the socket, or throws to refuse the caller.
  using OnHello = std::function<void(const wire::HelloT&, net::Socket&)>;

  Greeter(net::EventLoop& loop, const net::Address& address, std::string run, OnHello on_hello);

  [[nodiscard]] net::Address address() const { return listener_.address(); }

 private:
  struct Caller {
    explicit Caller(net::Socket accepted) : socket(std::move(accepted)), deadline(socket.loop()) {}
    net::Socket socket;
    net::Timer deadline;
  };

  void on_accept(net::Socket socket);
  void greet(net::Socket socket, const std::vector<std::byte>& frame);

  std::string run_;
  OnHello on_hello_;
  std::list<Caller> callers_;
  net::Listener listener_;
};

}  // namespace weightwire
