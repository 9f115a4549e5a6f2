#include "peer/describe.h"

#include <future>
#include <optional>
#include <thread>
#include <variant>

#include "peer/connection.h"

namespace weightwire {
namespace {

// One attempt.
class Inquiry {
 public:
  using Reply = std::variant<std::vector<LogicalTensor>, Failure>;

  Inquiry(const net::Address& address, const SubscriberOptions& options)
      : loop_([this](const Failure& failure) { end(failure); }) {
    loop_.post([&] {
      dialer_.emplace(loop_, address, options.connect_timeout,
                      [this, &options](net::Socket socket, const std::string& error) {
                        if (!socket) return end(Failure{ErrorKind::kConnection, error});
                        ask(std::move(socket), options);
                      });
    });
  }
  Inquiry(const Inquiry&) = delete;
  Inquiry& operator=(const Inquiry&) = delete;
  ~Inquiry() { loop_.stop(); }

  std::optional<Reply> wait(Seconds timeout) {
    if (future_.wait_until(deadline_after(timeout)) != std::future_status::ready) {
      return std::nullopt;
    }
    return future_.get();
  }

 private:
  void ask(net::Socket socket, const SubscriberOptions& options) {
    connection_.emplace(
        std::move(socket), options.peer_timeout,
        [this](const Message& message) {
          dispatch(message, [this](const wire::DescriptionT& description) {
            end(read_layout(description.tensors, {}).tensors);
          });
        },
        [this](const Failure& failure) { end(failure); });
    connection_->send(wire::HelloT{.protocol = kProtocolVersion, .run = options.run});
    connection_->send(wire::DescribeT{});
  }

  void end(Reply reply) {
    if (!std::exchange(ended_, true)) reply_.set_value(std::move(reply));
  }

  std::promise<Reply> reply_;
  std::future<Reply> future_ = reply_.get_future();
  bool ended_ = false;
  net::EventLoop loop_;
  std::optional<net::Dialer> dialer_;
  std::optional<Connection> connection_;
};

}  // namespace

std::vector<LogicalTensor> describe_trainer(const net::Address& address,
                                            const SubscriberOptions& options, Seconds timeout) {
  for (const Clock::time_point give_up = deadline_after(options.connect_timeout);;
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    std::optional<Inquiry::Reply> reply = Inquiry(address, options).wait(timeout);
    if (!reply) {
      fail<TimeoutError>(
          "after {:g} s, the trainer at {} has not said what it publishes; start all of its ranks",
          timeout.count(), address.text());
    }
    const Failure* failure = std::get_if<Failure>(&*reply);
    if (failure == nullptr) return std::get<0>(std::move(*reply));
    if (failure->kind != ErrorKind::kConnection) throw_failure(*failure);
    if (Clock::now() < give_up) continue;
    fail<ConnectionError>(
        "could not connect to the trainer at {} within {:g} s: {}. Start the publisher, or check "
        "its address",
        address.text(), options.connect_timeout.count(), failure->message);
  }
}

}  // namespace weightwire
