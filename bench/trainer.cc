#include <atomic>
#include <cstring>

#include "dense.h"
#include "roles.h"
#include "training.h"
#include "weightwire/publisher.h"

namespace weightwire::bench {
namespace {

class Trainer {
 public:
  Trainer(const Setting& setting, int number)
      : options_(setting.options),
        number_(number),
        rank_(setting, setting.model.trainer_arena(number, options_.trainers), number) {}

  Handlers handlers() {
    return {
        {"start", [this](const Json& request) { return start(request.at("address")); }},
        {"prepare", [this](const Json&) { return prepare(); }},
        {"train", [this](const Json&) { return train(); }},
        {"copy",
         [this](const Json&) {
           return Json{{"ms", rank_.compute->fastest_copy(copy_.data(), rank_.weights.bytes())}};
         }},
        {"publish", [this](const Json& request) { return publish(request.at("step")); }},
        {"wait", [this](const Json& request) { return wait(request.at("until")); }},
        {"open_dense", [this](const Json& request) { return open_dense(request); }},
        {"send_dense", [this](const Json&) { return send_dense(); }},
    };
  }

 private:
  Json start(const std::string& address) {
    publisher_.emplace(address, PublisherOptions{.rank = number_,
                                                 .world_size = options_.trainers,
                                                 .transport = options_.transport,
                                                 .threads = options_.threads,
                                                 .peer_timeout = kPatience});
    for (const Share& share : rank_.arena.shares) {
      publisher_->add(share.of->tensor.name, rank_.tensor_of(share),
                      {.global_shape = share.of->tensor.shape, .offset = share.offset});
    }
    publisher_->start();
    const PublisherStats stats = publisher_->stats();
    return {{"address", publisher_->address()},
            {"device", rank_.device == Device::cpu() ? "cpu" : "cuda"},
            {"baseline_bytes", stats.baseline_bytes},
            {"extra_bytes", stats.device_bytes}};
  }

  Json prepare() {
    training_.emplace(rank_, number_);
    if (number_ == 0) copy_ = rank_.backend->allocate(rank_.weights.size());
    refresh_mirror();
    return train();
  }

  Json train() {
    training_->step();
    return {{"changed", refresh_mirror()}};
  }

  // Returns the 16-bit words that have changed. Only bfloat16 tensors ever do.
  std::uint64_t refresh_mirror() {
    std::atomic<std::uint64_t> changed = 0;
    rank_.beside_mirror([&](std::span<const std::byte> ours, std::byte* mirror) {
      std::uint16_t in_run = 0;
      for (std::size_t i = 0; i < ours.size() / 2; ++i) {
        in_run += load<std::uint16_t>(&ours[2 * i]) != load<std::uint16_t>(mirror + 2 * i) ? 1 : 0;
      }
      changed += in_run;
      std::memcpy(mirror, ours.data(), ours.size());
    });
    return changed;
  }

  Json publish(std::int64_t step) {
    const double began = now_ms();
    const double ms =
        rank_.compute->time([&] { ticket_ = publisher_->publish(step, rank_.compute->stream()); });
    return {{"began", began}, {"ms", ms}};
  }

  Json wait(Stage until) {
    ticket_->wait(until, kPatience, options_.replicas);
    return Json::object();
  }

  Json open_dense(const Json& request) {
    training_.reset();
    copy_ = {};
    dense_.emplace(rank_, request.at("transport"), number_, request.at("receivers"));
    return Json::object();
  }

  Json send_dense() {
    const double began = now_ms();
    dense_->send();
    return {{"began", began}};
  }

  const Options& options_;
  int number_;
  Rank rank_;
  std::optional<Training> training_;
  Buffer copy_;
  std::optional<Publisher> publisher_;
  std::optional<Ticket> ticket_;
  std::optional<DenseSender> dense_;
};

}  // namespace

void run_trainer(const Setting& setting, int rank, Pipe& pipe) {
  Trainer trainer(setting, rank);
  const Handlers handlers = trainer.handlers();
  while (true) serve_one(pipe, handlers, kPatience);
}

}  // namespace weightwire::bench
