#include "net/event_loop.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <future>

#include "base/threads.h"
#include "net/asio_loop.h"

namespace weightwire::net {

namespace {

void stop_after(asio::io_context& context, int rounds) {
  asio::post(context, [&context, rounds] {
    rounds == 0 ? context.stop() : stop_after(context, rounds - 1);
  });
}

}  // namespace

EventLoop::EventLoop(std::function<void(const Failure&)> on_failure)
    : impl_(std::make_unique<Impl>()) {
  impl_->thread = start_thread("ww-loop", [this, on_failure = std::move(on_failure)] {
    while (!impl_->context.stopped()) {
      try {
        impl_->context.run();
      } catch (...) {
        on_failure(current_failure());
      }
    }
  });
}

EventLoop::~EventLoop() { stop(); }

void EventLoop::post(Callback callback) { asio::post(impl_->context, std::move(callback)); }

void EventLoop::call(const Callback& callback) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::ref(callback));
  std::future<void> done = task->get_future();
  post([task] { (*task)(); });
  done.get();
}

void EventLoop::stop() {
  if (!impl_->thread.joinable()) return;
  // A few more rounds, in which messages that are queued behind one another get written.
  constexpr int kLastRounds = 8;
  stop_after(impl_->context, kLastRounds);
  impl_->thread.join();
}

struct Timer::Impl {
  asio::steady_timer timer;
  std::uint64_t generation = 0;
};

Timer::Timer(EventLoop& loop)
    : impl_(std::make_shared<Impl>(Impl{asio::steady_timer(loop.impl().context)})) {}

Timer::~Timer() = default;

void Timer::start(Seconds delay, Callback callback) {
  impl_->timer.expires_after(to_clock(delay));
  impl_->timer.async_wait([weak = std::weak_ptr(impl_), generation = ++impl_->generation,
                           callback = std::move(callback)](std::error_code) {
    // A wait that has already expired is not cancelled, so its error code proves nothing.
    const std::shared_ptr<Impl> impl = weak.lock();
    if (impl && impl->generation == generation) callback();
  });
}

void Timer::cancel() {
  ++impl_->generation;
  impl_->timer.cancel();
}

struct ReadWatch::Impl {
  asio::posix::stream_descriptor descriptor;
  bool waiting = false;
};

ReadWatch::ReadWatch(EventLoop& loop, int descriptor)
    : impl_(std::make_shared<Impl>(Impl{{loop.impl().context, descriptor}})) {}

ReadWatch::~ReadWatch() { impl_->descriptor.release(); }

void ReadWatch::once(Callback callback) {
  if (std::exchange(impl_->waiting, true)) return;
  impl_->descriptor.async_wait(
      asio::posix::descriptor_base::wait_read,
      [weak = std::weak_ptr(impl_), callback = std::move(callback)](std::error_code) {
        if (const std::shared_ptr<Impl> impl = weak.lock()) {
          impl->waiting = false;
          callback();
        }
      });
}

Doorbell::Doorbell(EventLoop& loop, Callback callback)
    : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), callback_(std::move(callback)) {
  if (descriptor_ < 0) fail<Error>("cannot open an eventfd; raise `ulimit -n`");
  watch_ = std::make_unique<ReadWatch>(loop, descriptor_);
  listen();
}

Doorbell::~Doorbell() {
  watch_.reset();
  close(descriptor_);
}

void Doorbell::ring() const noexcept { eventfd_write(descriptor_, 1); }

void Doorbell::listen() {
  watch_->once([this] {
    eventfd_t rings = 0;
    eventfd_read(descriptor_, &rings);
    listen();
    callback_();
  });
}

}  // namespace weightwire::net
