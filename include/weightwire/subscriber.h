// The engine's side.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "weightwire/export.h"
#include "weightwire/tensor.h"
#include "weightwire/version.h"

namespace weightwire {

struct SubscriberOptions {
  /// The same on all ranks of one replica, and different between replicas. A replica of one rank
  /// may leave it empty, and is then named after its host and process.
  std::string replica = {};
  int rank = 0;
  int world_size = 1;
  /// "auto", "ucx" or "tcp".
  std::string transport = "auto";
  /// A trainer that gives another run name is refused.
  std::string run = {};
  /// Bytes to use on the weights' device, nearly all for staging. Default: an eighth of the shard
  /// or 256 MiB, whichever is larger.
  std::optional<std::size_t> device_budget = {};
  /// Pinned host memory for what does not fit a GPU's staging, or cannot be written straight to
  /// it. Same default. CPU weights do not use it.
  std::optional<std::size_t> host_budget = {};
  /// Threads for an install into CPU weights. 0 means the cores available, 16 at most.
  int threads = 0;
  /// How long start() keeps dialling the trainer.
  Seconds connect_timeout{10};
  /// A trainer that is silent for this long is dropped and dialled again.
  Seconds peer_timeout{30};
};

/// Which part of a logical tensor a view holds.
struct SubscribeAs {
  /// Default: the view's shape.
  Shape global_shape = {};
  /// Where the view starts in the logical tensor. Default: zeros.
  Shape offset = {};
};

/// The arguments of one add().
struct NamedView {
  std::string name;
  Tensor tensor;
  SubscribeAs as = {};
};

/// What the views that are given to rebalance() hold.
enum class Contents {
  /// The live version: the engine moves the experts' weights itself.
  kLive,
  /// Anything. The rank has no version until all of its weights have been sent again.
  kUnknown,
};

/// One expert of a tensor that was published with `experts`.
struct Expert {
  std::string tensor;
  std::int64_t index = 0;

  friend bool operator==(const Expert&, const Expert&) = default;
};

/// What an install did. Copyable and thread-safe, and may outlive its subscriber.
class WEIGHTWIRE_API Update {
 public:
  [[nodiscard]] Version version() const { return version_; }
  /// The tensors that were written since the version before, in the order they were added.
  [[nodiscard]] std::vector<std::string> changed() const;
  /// Those of this rank's experts that were, by tensor and then by index.
  [[nodiscard]] std::vector<Expert> changed_experts() const;

  /// Internal.
  struct History;
  Update(Version version, std::shared_ptr<const History> history, std::uint64_t since);

 private:
  Version version_;
  std::shared_ptr<const History> history_;
  std::uint64_t since_;
};

/// Derives, in place and on `stream`, what views cannot express from the tensors that changed. It
/// may call only the subscriber's const functions.
using RefreshHook = std::function<void(const Update& update, Stream stream)>;

enum class State {
  /// The live version is the newest that the trainer has committed.
  kCurrent,
  /// A newer version is on its way, or ready.
  kBehind,
  /// The trainer is gone. The live version is still good, and the subscriber keeps dialling.
  kDisconnected,
  /// There is no version, or the next one does not fit in staging. Call sync().
  kNeedsSync,
};

struct SubscriberStats {
  /// The transport in use, and how and why it is used. Empty until the trainer has been reached.
  std::string transport;
  std::string transport_note;
  /// Allocated on the weights' device.
  std::size_t device_bytes = 0;
  /// Pinned host memory, when the weights are on a GPU.
  std::size_t host_bytes = 0;
  /// All that the trainer has sent so far: weight data and messages.
  std::uint64_t bytes_received = 0;
  /// Why the last connection ended or was refused. Empty while connected.
  std::string last_error;
};

/// Keeps one engine rank's weights in step. Only install() and sync() write to them. Move-only.
/// One thread at a time may call the functions that are not const; once it has started, any
/// thread may call the others.
class WEIGHTWIRE_API Subscriber {
 public:
  /// `address` is the publisher's address().
  explicit Subscriber(const std::string& address, SubscriberOptions options = {});
  Subscriber(Subscriber&&) noexcept;
  Subscriber& operator=(Subscriber&&) noexcept;
  ~Subscriber();

  /// Declares a view, before start(). Its dtype is the served one, or float32 for a tensor served
  /// in 16 bits. All views must be on one device. Throws LayoutError.
  void add(std::string name, const Tensor& tensor, const SubscribeAs& as = {});

  /// Before start(). install() and sync() call it once they have switched versions. If it throws,
  /// so do they, and the rank has no version until one of them has called it again with success.
  void set_refresh_hook(RefreshHook hook);

  /// Allocates staging, connects, and checks the layout against the trainer's. Throws LayoutError,
  /// ConnectionError or TransportError, after which it may be called again. If some trainer ranks
  /// have not started, the first call that waits reports a wrong layout.
  void start();

  /// Blocks until the newest step, or one that is `at_least` that step, is live. An update that
  /// does not fit in staging is streamed into the weights, and version() is empty meanwhile, also
  /// after a TimeoutError. No forward pass may run during it, except earlier ones on `stream`.
  Update sync(Seconds timeout = Seconds(30), std::optional<std::int64_t> at_least = {},
              Stream stream = nullptr);

  /// Switches to the newest ready version, if there is one. Call it between two decode steps. It
  /// waits for nothing: on a GPU it only enqueues work on `stream`. For replicas of one rank.
  std::optional<Update> install(Stream stream = nullptr);
  /// Switches to exactly `version`, which ready() gave on any rank of this replica.
  Update install(const Version& version, Stream stream = nullptr);

  /// Gives slots to other experts, between two steps: `views` replace the views whose memory they
  /// take, which they must fill. Staged versions are sent again for the new views, and it waits up
  /// to `timeout` for that. Returns false if what was ready is lost: then no rank of the replica
  /// may install what ready() gave before. Throws LayoutError, and then has changed nothing.
  bool rebalance(const std::vector<NamedView>& views, Contents contents,
                 Seconds timeout = Seconds(30));

  /// The newest version that every rank of this replica can install and some rank has not.
  [[nodiscard]] std::optional<Version> ready() const;
  /// Waits for ready() to give a version. Empty if none comes in time.
  [[nodiscard]] std::optional<Version> wait_ready(Seconds timeout) const;

  /// What the weights hold, bit for bit. Empty if this rank cannot vouch for them.
  [[nodiscard]] std::optional<Version> version() const;
  /// The newest committed version that the trainer has announced.
  [[nodiscard]] std::optional<Version> latest() const;
  /// latest()'s step minus version()'s. Empty unless both exist and share an epoch.
  [[nodiscard]] std::optional<std::int64_t> lag() const;
  [[nodiscard]] State state() const;
  [[nodiscard]] SubscriberStats stats() const;

  /// Waits for enqueued installs, then frees everything. The destructor calls it.
  void close() noexcept;

 private:
  class Impl;
  [[nodiscard]] Impl& impl() const;
  std::unique_ptr<Impl> impl_;
};

}  // namespace weightwire
