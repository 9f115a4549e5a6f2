#include "publisher/greeter.h"

#include "base/log.h"
#include "peer/connection.h"

namespace weightwire {

Greeter::Greeter(net::EventLoop& loop, const net::Address& address, std::string run,
                 OnHello on_hello)
    : run_(std::move(run)),
      on_hello_(std::move(on_hello)),
      listener_(loop, address, [this](net::Socket socket) { on_accept(std::move(socket)); }) {}

void Greeter::on_accept(net::Socket socket) {
  constexpr std::uint32_t kMaxHelloBytes = 4 * kKiB;
  const auto caller = callers_.emplace(callers_.end(), std::move(socket));
  caller->deadline.start(Seconds(10), [this, caller] { callers_.erase(caller); });
  net::read_frame(caller->socket, kMaxHelloBytes,
                  [this, caller](const net::Frame& frame, const std::string& error) {
                    net::Socket greeted = std::move(caller->socket);
                    callers_.erase(caller);
                    if (error.empty()) greet(std::move(greeted), frame);
                  });
}

void Greeter::greet(net::Socket socket, const net::Frame& frame) {
  try {
    dispatch(decode(frame), [&](const wire::HelloT& hello) {
      if (hello.protocol != kProtocolVersion) {
        fail<Error>(
            "the trainer speaks protocol {} (weightwire {}), and its peer speaks {}; use one "
            "release on both sides",
            kProtocolVersion, library_version(), hello.protocol);
      }
      if (hello.run != run_) {
        fail<ConnectionError>(
            "the trainer there belongs to another run than '{}'; check the "
            "address and the run names",
            hello.run);
      }
      on_hello_(hello, socket);
    });
  } catch (const Error& error) {
    log(LogLevel::kInfo, "refused a connection: {}", error.what());
    if (socket) refuse(std::move(socket), current_failure());
  }
}

}  // namespace weightwire
