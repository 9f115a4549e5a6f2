// A started publisher: its threads, and the order in which passes, packs and verdicts happen.
#pragma once

#include <future>
#include <memory>
#include <optional>

#include "publisher/board.h"
#include "publisher/control.h"
#include "publisher/encoder.h"
#include "publisher/feed_server.h"
#include "publisher/greeter.h"

namespace weightwire {

class PublisherRuntime {
 public:
  /// `shards` must outlive this.
  PublisherRuntime(const net::Address& address, PublisherOptions options, const Shards& shards);
  PublisherRuntime(const PublisherRuntime&) = delete;
  PublisherRuntime& operator=(const PublisherRuntime&) = delete;
  ~PublisherRuntime();

  /// The first half of close().
  void end_waits();

  [[nodiscard]] const net::Address& address() const { return address_; }
  [[nodiscard]] std::shared_ptr<const Board> board() const { return board_; }
  [[nodiscard]] PublisherStats stats() const;

  std::shared_ptr<const Board::Step> publish(std::int64_t step, Stream stream);

 private:
  /// A call of publish() that waits for its turn.
  struct Turn {
    std::int64_t step;
    std::shared_ptr<std::promise<PassSpace>> space;
    bool readers_chosen = false;
    bool readers_given_up = false;
  };

  // On the loop thread.
  void start(const Shards& shards);
  void on_control(const Message& message);
  void request_turn(Turn turn);
  void grant_turn_if_due();
  void deny_turn(const Failure& failure);
  void end_pass(std::int64_t step, const DiffTotals& totals);
  void on_failure(const Failure& failure);

  void stop_threads();

  net::Address address_;
  PublisherOptions options_;
  std::shared_ptr<Board> board_ = std::make_shared<Board>();
  std::unique_ptr<Backend> backend_;
  Encoder encoder_;

  net::EventLoop loop_;
  Worker packer_{"ww-pack"};
  Worker waiter_{"ww-wait"};

  std::optional<Failure> failure_;
  std::optional<Turn> turn_;
  std::optional<net::Timer> turn_deadline_;
  std::optional<FeedServer> feeds_;
  std::unique_ptr<Control> control_;
  std::optional<Greeter> greeter_;
};

}  // namespace weightwire
