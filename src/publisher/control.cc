#include "publisher/control.h"

#include "peer/options.h"

namespace weightwire {

ControlServer::ControlServer(const PublisherOptions& options, Deliver deliver)
    : peer_timeout_(options.peer_timeout),
      deliver_(std::move(deliver)),
      coordinator_(random_id(), options.world_size, [this](PeerId peer, const Message& message) {
        if (peer == kLocalPeer) return deliver_(message);
        peers_.at(peer).send(message);
      }) {}

void ControlServer::accept(net::Socket& socket) {
  const PeerId peer = ++last_peer_;
  peers_.try_emplace(
      peer, std::move(socket), peer_timeout_,
      [this, peer](const Message& message) { coordinator_.receive(peer, message); },
      [this, peer](const Failure& failure) {
        coordinator_.on_gone(peer, failure.message);
        peers_.erase(peer);
      });
}

void ControlServer::refuse_all(const Failure& failure) {
  for (auto& [peer, connection] : peers_) connection.refuse(failure);
}

ControlClient::ControlClient(net::EventLoop& loop, net::Address address, PublisherOptions options,
                             Deliver deliver)
    : loop_(loop),
      address_(std::move(address)),
      options_(std::move(options)),
      deliver_(std::move(deliver)),
      give_up_(deadline_after(options_.connect_timeout)),
      held_{wire::HelloT{.protocol = kProtocolVersion, .run = options_.run}},
      retry_(loop) {
  dial();
}

void ControlClient::dial() {
  dialer_.emplace(
      loop_, address_, options_.connect_timeout,
      [this](net::Socket socket, const std::string& error) {
        if (socket) return on_connected(std::move(socket));
        if (Clock::now() < give_up_) return retry_.start(Seconds(0.05), [this] { dial(); });
        deliver_(refusal_for(
            {ErrorKind::kConnection,
             fmt::format("trainer rank {} found no rank 0 at {} within {:g} s ({}); check "
                         "the address, or raise connect_timeout",
                         options_.rank, address_.text(), options_.connect_timeout.count(),
                         error)}));
      });
}

void ControlClient::on_connected(net::Socket socket) {
  connection_.emplace(
      std::move(socket), options_.peer_timeout, deliver_, [this](const Failure& failure) {
        deliver_(refusal_for({failure.kind, fmt::format("trainer rank 0 at {}: {}", address_.text(),
                                                        failure.message)}));
      });
  for (const Message& message : std::exchange(held_, {})) connection_->send(message);
}

void ControlClient::send(const Message& message) {
  if (connection_) return connection_->send(message);
  held_.push_back(message);
}

void ControlClient::refuse_all(const Failure& failure) {
  retry_.cancel();
  dialer_.reset();
  if (connection_) connection_->refuse(failure);
}

void ControlClient::accept(net::Socket& /*socket*/) {
  fail<UsageError>("this is trainer rank {}; connect to rank 0, at {}", options_.rank,
                   address_.text());
}

}  // namespace weightwire
