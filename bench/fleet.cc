#include "fleet.h"

#include <unistd.h>

#include <new>

#include "base/failure.h"

namespace weightwire::bench {
namespace {

// Better an error now than the kernel's choice of what to kill later.
void require_memory(const Options& options, const Model& model) {
  const std::size_t installed =
      static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  // The mirror; then weights, baseline and copy; AdamW's three states; each replica's weights.
  const std::size_t copies =
      options.device != "cpu"
          ? 1
          : 2 + (options.density ? 2 : 8) * options.trainers.dp + options.replicas;
  if (model.bytes() <= installed / copies) return;
  fail<MemoryError>("this run needs over {} of memory, and the host has {}; use a smaller model{}",
                    format_size(model.bytes() * copies), format_size(installed),
                    options.density ? "" : ", or --density, which needs no optimizer state");
}

// Asks a child, because a process that has touched CUDA cannot fork.
std::string default_device() {
  Child probe("the GPU probe", [](Pipe& pipe) { pipe.send({{"gpus", count_gpus()}}); });
  if (!probe.has_answer(kPatience)) {
    fail<DeviceError>("the GPU driver does not answer; use --device cpu");
  }
  return probe.take_answer().at("gpus") == 0 ? "cpu" : "cuda";
}

}  // namespace

Fleet::Fleet(const Options& options) : setting_{options, Model(options), {}} {
  constexpr int kMostProcesses = 256;
  if (options.trainers.ranks() + options.replicas * options.engines.ranks() > kMostProcesses) {
    fail<UsageError>(
        "the bench runs a process for each rank, and {} at most; try `weightwire plan`",
        kMostProcesses);
  }
  if (options.device.empty()) setting_.options.device = default_device();
  require_memory(setting_.options, setting_.model);
  mirror_ = allocate_shared(setting_.model.bytes());
  setting_.mirror = mirror_.bytes();
  metadata_ = allocate_shared(options.replicas * sizeof(StepMetadata));

  for (int rank = 0; rank < options.trainers.ranks(); ++rank) {
    trainers_.push_back(
        &children_.emplace_back(fmt::format("trainer rank {}", rank),
                                [&](Pipe& pipe) { run_trainer(setting_, rank, pipe); }));
  }
  for (int replica = 0; replica < options.replicas; ++replica) {
    StepMetadata& metadata = *new (metadata_.as<StepMetadata>() + replica) StepMetadata{};
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&metadata.barrier, &shared, options.engines.ranks());
    for (int rank = 0; rank < options.engines.ranks(); ++rank) {
      engines_.push_back(&children_.emplace_back(
          fmt::format("engine-{} rank {}", replica, rank),
          [&](Pipe& pipe) { run_engine(setting_, replica, rank, metadata, pipe); }));
    }
  }
}

Fleet::~Fleet() {
  // Stopped first, so that none reports the end of another.
  for (const Child& child : children_) child.freeze();
}

void Fleet::tell(const Group& group, const char* verb, Json request) {
  request["do"] = verb;
  for (const Child* child : group) child->send(request);
}

std::vector<Json> Fleet::collect(const Group& group) {
  const Clock::time_point deadline = deadline_after(2 * kPatience);
  std::vector<Json> answers;
  for (Child* child : group) {
    while (!child->has_answer(Seconds(0.2))) {
      // What this one waits for may have died.
      for (Child& other : children_) other.has_answer(Seconds(0));
      if (Clock::now() > deadline) fail<TimeoutError>("{} does not answer", child->name());
    }
    answers.push_back(child->take_answer());
  }
  return answers;
}

std::vector<Json> Fleet::ask(const Group& group, const char* verb, Json request) {
  tell(group, verb, std::move(request));
  return collect(group);
}

}  // namespace weightwire::bench
