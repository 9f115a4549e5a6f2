#pragma once

#include <memory>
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
  Lifecycle(const std::string& address, Options options)
      : address_(net::Address::parse(address)), options_(std::move(options)) {
    check_common_options(options_);
  }

  [[nodiscard]] const net::Address& address() const { return address_; }

  void add(Shard shard) {
    require_unstarted("add()");
    shards_.add(std::move(shard));
  }

  void start() {
    require_unstarted("start()");
    runtime_ = std::make_unique<Runtime>(address_, options_, shards_);
  }

  /// `call` names the caller's function, for the error if there is no runtime.
  [[nodiscard]] Runtime& started(const char* call) const {
    if (!runtime_)
      fail<UsageError>("{} was called {}", call, closed_ ? "after close()" : "before start()");
    return *runtime_;
  }

  void close() noexcept {
    closed_ = true;
    runtime_.reset();
  }

 private:
  void require_unstarted(const char* call) const {
    if (runtime_ || closed_)
      fail<UsageError>("{} was called after {}", call, closed_ ? "close()" : "start()");
  }

  net::Address address_;
  Options options_;
  Shards shards_;
  std::unique_ptr<Runtime> runtime_;
  bool closed_ = false;
};

}  // namespace weightwire
