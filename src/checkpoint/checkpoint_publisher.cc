#include <unordered_set>

#include "base/failure.h"
#include "base/log.h"
#include "checkpoint/roles.h"
#include "checkpoint/run_folders.h"
#include "checkpoint/slices.h"
#include "checkpoint/watch.h"
#include "weightwire/checkpoint.h"

namespace weightwire {
namespace {

/// How each tensor of one checkpoint is served.
class Declarations {
 public:
  Declarations(const Candidate& checkpoint, const CheckpointOptions& options) : options_(options) {
    for (const StoredTensor& stored : checkpoint.tensors) names_.insert(stored.tensor.name);
    for (const std::string& pattern : options.keep_float32) {
      const auto matches = [&](const std::string& name) { return matches_any({pattern}, name); };
      if (std::ranges::any_of(names_, matches)) continue;
      fail<UsageError>({.cause = fmt::format("keep_float32 has '{}', which matches no tensor of {}",
                                             pattern, checkpoint.path.string()),
                        .remedy = "give a shell-style pattern, such as '*.norm.weight'"});
    }
    if (!options.serve_as) return;
    kept_ = float32_patterns(checkpoint.tensors.front().file.parent_path(), *options.serve_as);
    kept_.insert(kept_.end(), options.keep_float32.begin(), options.keep_float32.end());
  }

  [[nodiscard]] PublishAs of(const Slices::Slice& slice) const {
    const LogicalTensor& whole = slice.whole;
    // bitsandbytes may store its 4-bit values under any dtype, and those bits are no numbers.
    const bool packed = names_.contains(whole.name + ".absmax");
    PublishAs as{.global_shape = whole.shape,
                 .offset = slice.offset,
                 .allow_nonfinite = options_.allow_nonfinite || packed,
                 .experts = is_named_as_experts(whole)};
    if (whole.dtype == DType::kFloat32 && !packed) {
      const bool kept = is_named_as_scales(whole) || matches_any(kept_, whole.name);
      (kept ? as.also_serve_as : as.serve_as) = options_.serve_as;
    }
    return as;
  }

 private:
  CheckpointOptions options_;
  std::unordered_set<std::string> names_;
  std::vector<std::string> kept_;
};

}  // namespace

class CheckpointPublisher::Impl {
 public:
  Impl(const std::string& address, const std::filesystem::path& root,
       const PublisherOptions& options, const CheckpointOptions& as)
      : watches_(as.watch),
        one_rank_(options.world_size == 1),
        publisher_(address, options),
        watch_(root, as),
        slices_(served().tensors, options.rank, options.world_size, options.threads) {
    // Every rank holds it, so ranks that have read different checkpoints diverge.
    if (!one_rank_) publisher_.add(std::string(kCheckpointDigest), {&digest_, DType::kUInt64});
    const Declarations declarations(served(), as);
    bool narrows = false;
    for (const Slices::Slice& slice : slices_.all()) {
      const PublishAs declared = declarations.of(slice);
      narrows |= declared.serve_as.has_value();
      publisher_.add(slice.whole.name, slice.view, declared);
    }
    if (as.serve_as && !narrows) {
      log(LogLevel::kWarning, "serve_as has no effect: {} has no float32 weights",
          served().path.string());
    }

    try {
      publisher_.start();
      if (!publish(served())) {
        fail<CheckpointError>(
            {.cause = fmt::format("{} changed while it was being read", served().path.string()),
             .remedy = "try again"});
      }
    } catch (...) {
      publisher_.close();
      throw;
    }
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { publisher_.close(); }  // before its weights go

  [[nodiscard]] std::string address() const { return publisher_.address(); }
  [[nodiscard]] Status status() const { return publisher_.status(); }
  [[nodiscard]] const Candidate& served() const { return watch_.served(); }
  [[nodiscard]] const Ticket& ticket() const { return ticket_.value(); }

  std::optional<Ticket> poll() {
    if (!watches_) fail<UsageError>("poll() needs the option `watch`");
    std::optional<Candidate> next = watch_.next();
    try {
      if (!next || !publish(*next)) return std::nullopt;
    } catch (const CheckpointError& error) {
      log(LogLevel::kWarning, "skipping a checkpoint: {}", error.what());
      return std::nullopt;
    }
    watch_.set_served(std::move(*next));
    return ticket_;
  }

 private:
  // False if the files changed meanwhile.
  bool publish(const Candidate& checkpoint) {
    slices_.read(checkpoint.tensors);
    if (!one_rank_) digest_ = checkpoint.digest();
    if (!checkpoint.is_unchanged()) return false;
    if (checkpoint.passes_over_whole_file()) {
      log(LogLevel::kWarning,
          "serving the shards in {}, which are newer than its {}; delete that file, since "
          "transformers would load it",
          checkpoint.weights.string(), kWholeFile);
    }
    // Ranks may each miss a checkpoint, so they cannot count them.
    const std::int64_t step =
        step_in_path(checkpoint.path).value_or(one_rank_ ? 0 : checkpoint.changed_ms);
    const std::int64_t least = ticket_ ? ticket_->step() + 1 : 0;
    ticket_ = publisher_.publish(step >= least ? step : one_rank_ ? least : checkpoint.changed_ms);
    return true;
  }

  bool watches_;
  bool one_rank_;
  /// First, so that it checks the options.
  Publisher publisher_;
  Watch watch_;
  Slices slices_;
  std::optional<Ticket> ticket_;
  std::uint64_t digest_ = 0;
};

std::vector<CheckpointTensor> list_checkpoint_tensors(const std::filesystem::path& path) {
  const Watch watch(path, {});
  std::vector<CheckpointTensor> tensors;
  for (const StoredTensor& stored : watch.served().tensors) {
    const LogicalTensor& tensor = stored.tensor;
    tensors.push_back({tensor.name, tensor.shape, tensor.dtype, stored.file, stored.offset});
  }
  return tensors;
}

CheckpointPublisher::CheckpointPublisher(const std::string& address,
                                         const std::filesystem::path& path,
                                         const PublisherOptions& options,
                                         const CheckpointOptions& as)
    : impl_(std::make_unique<Impl>(address, path, options, as)) {}
CheckpointPublisher::CheckpointPublisher(CheckpointPublisher&&) noexcept = default;
CheckpointPublisher& CheckpointPublisher::operator=(CheckpointPublisher&&) noexcept = default;
CheckpointPublisher::~CheckpointPublisher() = default;

CheckpointPublisher::Impl& CheckpointPublisher::impl() const {
  if (!impl_) fail<UsageError>("this publisher has been closed, or moved from");
  return *impl_;
}

std::string CheckpointPublisher::address() const { return impl().address(); }
std::filesystem::path CheckpointPublisher::current() const { return impl().served().path; }
Ticket CheckpointPublisher::ticket() const { return impl().ticket(); }
Status CheckpointPublisher::status() const { return impl().status(); }
std::optional<Ticket> CheckpointPublisher::poll() { return impl().poll(); }
void CheckpointPublisher::close() noexcept { impl_.reset(); }

}  // namespace weightwire
