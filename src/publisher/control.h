// A trainer rank's line to the coordinator. On the loop thread.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "peer/connection.h"
#include "protocol/coordinator.h"
#include "weightwire/publisher.h"

namespace weightwire {

class Control {
 public:
  /// Gets what the coordinator sends to this rank. A Refusal is the last.
  using Deliver = std::function<void(const Message&)>;

  virtual ~Control() = default;
  virtual void send(const Message& message) = 0;
  /// publish() has been called.
  virtual void on_begun(std::int64_t /*step*/) {}
  /// Takes a peer that wants the coordinator, or throws.
  virtual void accept(net::Socket& socket) = 0;
  /// This rank has failed. Nothing is sent after this.
  virtual void refuse_all(const Failure& failure) = 0;
};

/// Rank 0, which runs the coordinator.
class ControlServer final : public Control {
 public:
  ControlServer(const PublisherOptions& options, Deliver deliver);

  void send(const Message& message) override { coordinator_.receive(kLocalPeer, message); }
  void on_begun(std::int64_t step) override { coordinator_.on_begun(step); }
  void accept(net::Socket& socket) override;
  void refuse_all(const Failure& failure) override;

 private:
  static constexpr PeerId kLocalPeer = 0;

  Seconds peer_timeout_;
  Deliver deliver_;
  Coordinator coordinator_;
  std::map<PeerId, Connection> peers_;
  PeerId last_peer_ = kLocalPeer;
};

/// Any other rank. Holds its messages until it has reached rank 0.
class ControlClient final : public Control {
 public:
  ControlClient(net::EventLoop& loop, net::Address address, PublisherOptions options,
                Deliver deliver);

  void send(const Message& message) override;
  void accept(net::Socket& socket) override;
  void refuse_all(const Failure& failure) override;

 private:
  void dial();
  void on_connected(net::Socket socket);

  net::EventLoop& loop_;
  net::Address address_;
  PublisherOptions options_;
  Deliver deliver_;
  Clock::time_point give_up_;
  std::vector<Message> held_;
  net::Timer retry_;
  std::optional<net::Dialer> dialer_;
  std::optional<Connection> connection_;
};

}  // namespace weightwire
