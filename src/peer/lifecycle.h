#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "base/failure.h"
#include "layout/shards.h"
#include "net/address.h"
#include "peer/options.h"

namespace weightwire {

/// What is behind a Publisher or a Subscriber: add() until start(), then a Runtime until close().
template <class Options, class Runtime>
class Lifecycle {
 public:
  /// `who` names the rank in errors.
  Lifecycle(const std::string& address, Options options, std::string who)
      : address_(net::Address::parse(address)),
        options_(std::move(options)),
        shards_(std::move(who)) {
    check_common_options(options_);
  }

  Lifecycle(const Lifecycle&) = delete;
  Lifecycle& operator=(const Lifecycle&) = delete;
  ~Lifecycle() { close(); }

  [[nodiscard]] const net::Address& address() const { return address_; }

  void add(Shard shard) {
    require_unstarted("add()");
    shards_.add(std::move(shard));
  }

  template <class... More>
  void start(const More&... more) {
    require_unstarted("start()");
    runtime_ = std::make_unique<Runtime>(address_, options_, shards_, more...);
  }

  /// Keeps another thread's close() from destroying the runtime.
  struct Hold {
    std::shared_lock<std::shared_mutex> lock;
    Runtime* runtime;

    Runtime* operator->() const { return runtime; }
  };

  /// `call` names the caller's function, for the error if there is no runtime.
  [[nodiscard]] Hold started(const char* call) const {
    std::shared_lock lock(mutex_);
    if (closed_) fail<UsageError>("{} was called after close()", call);
    if (!runtime_) fail<UsageError>("{} was called before start()", call);
    return {std::move(lock), runtime_.get()};
  }

  void close() noexcept {
    closed_ = true;
    if (runtime_) runtime_->end_waits();
    const std::lock_guard lock(mutex_);
    runtime_.reset();
  }

  void require_unstarted(const char* call) const {
    if (runtime_ || closed_) {
      fail<UsageError>("{} was called after {}", call, closed_ ? "close()" : "start()");
    }
  }

 private:
  net::Address address_;
  Options options_;
  Shards shards_;
  std::unique_ptr<Runtime> runtime_;
  mutable std::shared_mutex mutex_;
  std::atomic<bool> closed_ = false;
};

}  // namespace weightwire
