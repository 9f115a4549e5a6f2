#include "net/socket.h"

#include <fcntl.h>

#include <array>
#include <asio/connect.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>

#include "base/log.h"
#include "net/asio_loop.h"

namespace weightwire::net {

using asio::ip::tcp;

struct Socket::Impl {
  EventLoop& loop;
  tcp::socket socket;
};

namespace {

Address address_of(const tcp::endpoint& endpoint) {
  return {endpoint.address().to_string(), endpoint.port()};
}

// A program that the host starts must not keep our connections open.
void close_on_exec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

Socket adopt(EventLoop& loop, tcp::socket socket) {
  std::error_code ignored;
  (void)socket.set_option(tcp::no_delay(true), ignored);
  close_on_exec(socket.native_handle());
  return Socket(std::make_shared<Socket::Impl>(Socket::Impl{loop, std::move(socket)}));
}

// Asio would stop at 64 KiB a system call.
std::size_t as_much_as_fits(const std::error_code& error, std::size_t /*done*/) {
  return error ? 0 : 4 * kMiB;
}

auto unless_closed(std::shared_ptr<Socket::Impl> impl, Socket::Done done) {
  return [impl = std::move(impl), done = std::move(done)](std::error_code error, std::size_t) {
    if (impl->socket.is_open()) done(error);
  };
}

}  // namespace

Socket& Socket::operator=(Socket&& other) noexcept {
  close();
  impl_ = std::move(other.impl_);
  return *this;
}

EventLoop& Socket::loop() const { return impl_->loop; }

Address Socket::local() const {
  std::error_code ignored;
  return address_of(impl_->socket.local_endpoint(ignored));
}

Address Socket::peer() const {
  std::error_code ignored;
  return address_of(impl_->socket.remote_endpoint(ignored));
}

void Socket::read(std::span<std::byte> into, Done done) {
  asio::async_read(impl_->socket, asio::buffer(into.data(), into.size()), as_much_as_fits,
                   unless_closed(impl_, std::move(done)));
}

void Socket::write(std::span<const std::byte> head, std::span<const std::byte> body, Done done) {
  const std::array<asio::const_buffer, 2> both = {
      {{head.data(), head.size()}, {body.data(), body.size()}}};
  asio::async_write(impl_->socket, both, as_much_as_fits, unless_closed(impl_, std::move(done)));
}

void Socket::shutdown_send() {
  std::error_code ignored;
  (void)impl_->socket.shutdown(tcp::socket::shutdown_send, ignored);
}

void Socket::close() noexcept {
  if (!impl_) return;
  std::error_code ignored;
  (void)impl_->socket.close(ignored);
  impl_.reset();
}

bool closed_by_peer(std::error_code error) {
  return error == asio::error::eof || error == asio::error::connection_reset ||
         error == asio::error::broken_pipe;
}

std::string describe(std::error_code error) {
  return closed_by_peer(error) ? "the connection was closed" : error.message();
}

struct Listener::Impl : std::enable_shared_from_this<Impl> {
  Impl(EventLoop& owner, std::function<void(Socket)> callback)
      : loop(owner), acceptor(owner.impl().context), retry(owner), on_accept(std::move(callback)) {}

  void accept() {
    acceptor.async_accept([weak = weak_from_this()](std::error_code error, tcp::socket socket) {
      const std::shared_ptr<Impl> self = weak.lock();
      if (!self) return;
      if (error) {
        log(LogLevel::kWarning, "cannot accept a connection: {}", error.message());
        self->retry.start(Seconds(1), [listener = self.get()] { listener->accept(); });
        return;
      }
      self->accept();
      self->on_accept(adopt(self->loop, std::move(socket)));
    });
  }

  EventLoop& loop;
  tcp::acceptor acceptor;
  Timer retry;
  std::function<void(Socket)> on_accept;
};

Listener::Listener(EventLoop& loop, const Address& address, std::function<void(Socket)> on_accept)
    : impl_(std::make_shared<Impl>(loop, std::move(on_accept))) {
  try {
    const tcp::endpoint endpoint =
        *tcp::resolver(loop.impl().context)
             .resolve(address.host, std::to_string(address.port), tcp::resolver::numeric_service)
             .begin();
    if (!endpoint.address().is_loopback()) {
      fail<ConnectionError>(
          "cannot listen at {}: peers are not authenticated, so only a loopback address such as "
          "127.0.0.1 is allowed",
          address.text());
    }
    impl_->acceptor = tcp::acceptor(loop.impl().context, endpoint, /*reuse_addr=*/true);
  } catch (const std::system_error& error) {
    fail<ConnectionError>("cannot listen at {}: {}{}", address.text(), error.code().message(),
                          error.code() == asio::error::address_in_use
                              ? "; stop the program that holds the port, or use port 0"
                              : "");
  }
  close_on_exec(impl_->acceptor.native_handle());
  impl_->accept();
}

Listener::~Listener() = default;

Address Listener::address() const { return address_of(impl_->acceptor.local_endpoint()); }

struct Dialer::Impl : std::enable_shared_from_this<Impl> {
  Impl(EventLoop& owner, Done callback)
      : loop(owner),
        resolver(owner.impl().context),
        socket(owner.impl().context),
        deadline(owner),
        done(std::move(callback)) {}

  void connect(const std::vector<tcp::endpoint>& endpoints) {
    asio::async_connect(socket, endpoints,
                        [self = shared_from_this()](std::error_code error, const tcp::endpoint&) {
                          std::error_code ignored;
                          // Dialling a free loopback port can join a socket to itself.
                          if (!error && self->socket.local_endpoint(ignored) ==
                                            self->socket.remote_endpoint(ignored)) {
                            error = asio::error::connection_refused;
                          }
                          self->finish(error ? error.message() : "");
                        });
  }

  void finish(const std::string& error) {
    const Done callback = std::exchange(done, nullptr);
    Socket connected = callback && error.empty() ? adopt(loop, std::move(socket)) : Socket();
    cancel();
    if (callback) callback(std::move(connected), error);
  }

  void cancel() {
    std::error_code ignored;
    done = nullptr;
    deadline.cancel();
    resolver.cancel();
    (void)socket.close(ignored);
  }

  EventLoop& loop;
  tcp::resolver resolver;
  tcp::socket socket;
  Timer deadline;
  Done done;
};

Dialer::Dialer(EventLoop& loop, const Address& address, Seconds timeout, Done done)
    : impl_(std::make_shared<Impl>(loop, std::move(done))) {
  impl_->deadline.start(timeout, [impl = impl_.get()] { impl->finish("no answer"); });
  std::error_code not_numeric;
  const asio::ip::address numeric = asio::ip::make_address(address.host, not_numeric);
  if (!not_numeric) {
    impl_->connect({{numeric, address.port}});
    return;
  }
  impl_->resolver.async_resolve(
      address.host, std::to_string(address.port), tcp::resolver::numeric_service,
      [self = impl_](std::error_code error, const tcp::resolver::results_type& found) {
        if (error) {
          self->finish(error.message());
        } else if (self->done) {
          self->connect({found.begin(), found.end()});
        }
      });
}

Dialer::~Dialer() { impl_->cancel(); }

}  // namespace weightwire::net
