#include "support/cluster.h"

#include <future>

namespace weightwire::test {

Trainers::Trainers(const Model& model, Device device, int ranks, const Declare& declare,
                   PublisherOptions options)
    : device_(device), blocks_(options.baseline == Baseline::kNone) {
  options.world_size = ranks;
  options.threads = 2;
  for (options.rank = 0; options.rank < ranks; ++options.rank) {
    Trainer& trainer =
        ranks_.emplace_back(model, device, options.rank == 0 ? "127.0.0.1:0" : address(), options);
    declare(trainer, options.rank);
    trainer.publisher.start();
  }
}

std::vector<Ticket> Trainers::publish(std::int64_t step) {
  std::vector<std::future<Ticket>> calls;
  for (Trainer& trainer : ranks_) {
    trainer.write();
    calls.push_back(std::async(blocks_ ? std::launch::async : std::launch::deferred,
                               [&trainer, step] { return trainer.publisher.publish(step); }));
  }
  std::vector<Ticket> tickets;
  for (std::future<Ticket>& call : calls) tickets.push_back(call.get());
  finish_default_stream(device_);
  return tickets;
}

Replica::Replica(const Model& model, Device device, const std::string& address, int ranks,
                 const Declare& declare, SubscriberOptions options) {
  static int count = 0;
  if (options.replica.empty()) options.replica = "replica-" + std::to_string(count++);
  options.world_size = ranks;
  options.threads = 2;
  for (options.rank = 0; options.rank < ranks; ++options.rank) {
    Engine& engine = ranks_.emplace_back(Engine::Empty{}, model, device, address, options);
    declare(engine, options.rank);
    engine.subscriber.start();
  }
}

void Replica::sync() {
  for (Engine& engine : ranks_) engine.sync();
}

std::vector<Update> Replica::install_step(std::int64_t step) {
  std::vector<Update> updates = {ranks_.front().install_step(step)};
  for (std::size_t rank = 1; rank < ranks_.size(); ++rank) {
    updates.push_back(ranks_[rank].install(updates.front().version()));
  }
  return updates;
}

testing::AssertionResult Replica::hold(const Model& model) const {
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (testing::AssertionResult result = ranks_[rank].hold(model); !result) {
      return result << ", on rank " << rank;
    }
  }
  return testing::AssertionSuccess();
}

Box chunk(const Shape& shape, std::size_t dimension, int part, int parts) {
  Box box = Box::whole(shape);
  const std::int64_t each = (shape[dimension] + parts - 1) / parts;
  box.offset[dimension] = std::min(each * part, shape[dimension]);
  box.shape[dimension] = std::min(each, shape[dimension] - box.offset[dimension]);
  return box;
}

void append_quantized(const Values& values, Scaling scaling, Model& served) {
  const std::int64_t height = values.shape[values.shape.size() - 2];
  const std::int64_t width = values.shape.back();
  Shape shape(values.shape.begin(), values.shape.end() - 2);
  if (scaling == Scaling::kChannel) shape.insert(shape.end(), {height, 1});
  if (scaling == Scaling::kBlock) {
    shape.insert(shape.end(), {(height + 127) / 128, (width + 127) / 128});
  }
  const bool blocks = scaling == Scaling::kBlock;
  const Quantized result = reference_quantize(values.bits, values.stored, values.shape,
                                              blocks                         ? 128
                                              : scaling == Scaling::kChannel ? 1
                                                                             : height,
                                              blocks ? 128 : width);
  Random unused(0);
  served.emplace_back(values.name, values.shape, DType::kFloat8E4M3FN, unused).bits = result.values;
  served
      .emplace_back(values.name + (blocks ? "_scale_inv" : "_scale"), shape, DType::kFloat32,
                    unused)
      .bits = result.scales;
}

}  // namespace weightwire::test
