#include <algorithm>

#include "base/failure.h"
#include "base/log.h"
#include "base/units.h"
#include "checkpoint/slices.h"
#include "checkpoint/watch.h"
#include "weightwire/checkpoint.h"

namespace weightwire {
namespace {

PublishAs declaration_of(const Slices::Slice& slice, const CheckpointOptions& options) {
  const LogicalTensor& whole = slice.whole;
  const bool is_scale = whole.name.ends_with("_scale") || whole.name.ends_with("_scale_inv");
  return {.global_shape = whole.shape,
          .offset = slice.offset,
          .serve_as = whole.dtype == DType::kFloat32 && !is_scale ? options.serve_as : std::nullopt,
          .allow_nonfinite = options.allow_nonfinite,
          .experts = whole.shape.size() == 3 && whole.name.find("experts") != std::string::npos};
}

void require_same_tensors(const Candidate& served, const Candidate& next) {
  const auto [was, is] = std::ranges::mismatch(served.tensors, next.tensors, {},
                                               &StoredTensor::tensor, &StoredTensor::tensor);
  if (was == served.tensors.end() && is == next.tensors.end()) return;
  const auto describe = [](auto at, const Candidate& in) {
    return at == in.tensors.end() ? "no more tensors"
                                  : fmt::format("'{}' {}", at->tensor.name, at->tensor.kind());
  };
  fail<CheckpointError>(
      "{} is of another model: it has {} where the one being served has {}; publish it anew",
      next.path.string(), describe(is, next), describe(was, served));
}

}  // namespace

class CheckpointPublisher::Impl {
 public:
  Impl(const std::string& address, const std::filesystem::path& root,
       const PublisherOptions& options, const CheckpointOptions& as)
      : root_(root),
        settle_time_(as.settle_time),
        one_rank_(options.world_size == 1),
        publisher_(address, options),
        served_(newest_checkpoint(root)),
        slices_(served_.tensors, options.rank, options.world_size, options.threads) {
    for (const Slices::Slice& slice : slices_.all()) {
      publisher_.add(slice.whole.name, slice.view, declaration_of(slice, as));
    }
    try {
      publisher_.start();
      if (!publish(served_)) {
        fail<CheckpointError>("{} changed while it was being read; try again",
                              served_.path.string());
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
  [[nodiscard]] const Candidate& served() const { return served_; }
  [[nodiscard]] const Ticket& ticket() const { return ticket_.value(); }

  std::optional<Ticket> poll() {
    std::optional<Candidate> next = settled();
    if (!next) return std::nullopt;
    if (next->shares_a_file_with(served_)) {
      log(LogLevel::kWarning, "only some files of {} are new; it is served once all are",
          next->path.string());
      return std::nullopt;
    }
    require_same_tensors(served_, *next);
    if (!publish(*next)) return std::nullopt;
    served_ = std::move(*next);
    return ticket_;
  }

 private:
  // Gives each state of the files once.
  std::optional<Candidate> settled() {
    std::optional<Candidate> found;
    try {
      found = newest_checkpoint(root_);
    } catch (const CheckpointError& error) {
      log(LogLevel::kDebug, "no complete checkpoint: {}", error.what());
      return std::nullopt;
    }
    const bool earlier = found->number && found->number < served_.number;
    if (earlier || found->stamps == served_.stamps) return std::nullopt;
    if (std::exchange(seen_, found->stamps) != found->stamps) {
      settles_at_ = deadline_after(settle_time_);
    }
    if (!settles_at_ || Clock::now() < *settles_at_) return std::nullopt;
    settles_at_.reset();
    return found;
  }

  // False if the files changed meanwhile.
  bool publish(const Candidate& checkpoint) {
    slices_.read(checkpoint.tensors);
    if (!checkpoint.is_unchanged()) return false;
    // Ranks may each miss a checkpoint, so they cannot count them.
    const std::int64_t step = checkpoint.number.value_or(one_rank_ ? 0 : checkpoint.changed_ms);
    const std::int64_t least = ticket_ ? ticket_->step() + 1 : 0;
    ticket_ = publisher_.publish(step >= least ? step : one_rank_ ? least : checkpoint.changed_ms);
    return true;
  }

  std::filesystem::path root_;
  Seconds settle_time_;
  bool one_rank_;
  /// First, so that it checks the options.
  Publisher publisher_;
  Candidate served_;
  Slices slices_;
  std::optional<Ticket> ticket_;
  std::vector<FileStamp> seen_;
  std::optional<Clock::time_point> settles_at_;
};

CheckpointPublisher::CheckpointPublisher(const std::string& address,
                                         const std::filesystem::path& path,
                                         const PublisherOptions& options,
                                         const CheckpointOptions& as)
    : impl_(std::make_unique<Impl>(address, path, options, as)) {}
CheckpointPublisher::CheckpointPublisher(CheckpointPublisher&&) noexcept = default;
CheckpointPublisher& CheckpointPublisher::operator=(CheckpointPublisher&&) noexcept = default;
CheckpointPublisher::~CheckpointPublisher() = default;

CheckpointPublisher::Impl& CheckpointPublisher::impl() const {
  if (!impl_) fail<UsageError>("this publisher has been moved from");
  return *impl_;
}

std::string CheckpointPublisher::address() const { return impl().address(); }
std::filesystem::path CheckpointPublisher::current() const { return impl().served().path; }
Ticket CheckpointPublisher::ticket() const { return impl().ticket(); }
std::optional<Ticket> CheckpointPublisher::poll() { return impl().poll(); }

}  // namespace weightwire
