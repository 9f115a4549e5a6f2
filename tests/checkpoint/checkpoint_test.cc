// The checkpoint API beside a running trainer. program/ has the files that people bring.
#include <unistd.h>

#include <future>

#include "support/cluster.h"
#include "support/errors.h"
#include "weightwire/published.h"

namespace weightwire::test {
namespace {

namespace fs = std::filesystem;

class Checkpoint : public testing::Test {
 protected:
  ~Checkpoint() override {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  fs::path folder_ = fs::path(testing::TempDir()) / ("weightwire-" + std::to_string(getpid()));
};

TEST_F(Checkpoint, RanksSaveOneVersionOfATrainerThatDoesNotStop) {
  Random random(1);
  Model model = {{"w", {300, 260}, DType::kBFloat16, random}};
  Trainers trainers(model, {}, 2, [](Trainer& trainer, int rank) {
    trainer.add(0, chunk({300, 260}, 1, rank, 2), {.scaling = Scaling::kBlock});
  });
  std::vector<std::future<SavedCheckpoint>> savers;
  for (int rank = 0; rank < 4; ++rank) {
    savers.push_back(std::async(std::launch::async, [&, rank] {
      return save_checkpoint(trainers.address(), folder_,
                             {.rank = rank, .world_size = 4, .transport = "tcp"}, kLong, 2);
    }));
  }
  std::vector<Values> published;
  while (savers.front().wait_for(0s) != std::future_status::ready) {
    model[0].change(0.01, random);
    trainers.publish(std::ssize(published)).front().wait();
    published.push_back(model[0]);
  }
  const Version version = savers.front().get().version;
  for (int rank = 1; rank < 4; ++rank) EXPECT_EQ(savers[rank].get().version, version);

  Model served;
  append_quantized(published.at(version.step), Scaling::kBlock, served);
  CheckpointPublisher publisher("127.0.0.1:0", folder_);
  Engine engine(served, publisher.address());
  EXPECT_EQ(engine.sync().version(), publisher.ticket().wait().version);
  EXPECT_TRUE(engine.hold(served));
  EXPECT_TRUE(throws<UsageError>([&] { publisher.poll(); }, {"watch"}));
  publisher.close();
  EXPECT_TRUE(throws<UsageError>([&] { (void)publisher.address(); }, {"closed"}));
}

class BothDTypes : public OnDevice {
 protected:
  ~BothDTypes() override {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  fs::path folder_ = fs::path(testing::TempDir()) / ("weightwire-" + std::to_string(getpid()));
};

TEST_P(BothDTypes, EachEngineGetsItsOwnAndAgreesWithASave) {
  const Shape shape = add("router", {70, 130}, DType::kFloat32).shape;
  add("other", {3});
  Trainers trainers(model_, device(), 2, [&](Trainer& trainer, int rank) {
    trainer.add(0, chunk(shape, 1, rank, 2), {.also_serve_as = DType::kBFloat16});
    trainer.add(1, Box::whole({3}));
  });
  const Box box = chunk(shape, 0, 1, 2);
  Held wide(device(), DType::kFloat32, shape, box, &random_);
  Held narrow(device(), DType::kBFloat16, shape, box, &random_);
  std::deque<Subscriber> engines;
  for (const Held* held : {&wide, &narrow}) {
    engines.emplace_back(trainers.address()).add("router", held->tensor(), {shape, box.offset});
    engines.back().start();
  }
  for (std::int64_t step = 0; step < 3; ++step) {
    model_[0].change(0.05, random_);
    trainers.publish(step);
    for (Subscriber& engine : engines) engine.sync(kLong, step);
    finish_default_stream(device());
    EXPECT_TRUE(wide.holds(model_[0].bits));
    EXPECT_TRUE(narrow.holds(reference_cast(model_[0].bits, DType::kFloat32, DType::kBFloat16)));
  }
  const std::vector<PublishedTensor> published = query_tensors(trainers.address());
  ASSERT_EQ(published.size(), 2);
  EXPECT_EQ(published[0].also_served_as, DType::kBFloat16);

  using Names = std::vector<std::string>;
  EXPECT_EQ(save_checkpoint(trainers.address(), folder_).tensors, 2);
  for (Subscriber& engine : engines) {
    EXPECT_EQ(engine.verify(kLong), Names{});
    const Comparison comparison = engine.compare_with_checkpoint(folder_);
    EXPECT_EQ(comparison.different, Names{});
    EXPECT_EQ(comparison.undeclared, Names{"other"});
  }
  model_[0].change(0.5, random_);
  trainers.publish(3);
  for (Subscriber& engine : engines) {
    engine.sync(kLong, 3);
    EXPECT_EQ(engine.compare_with_checkpoint(folder_).different, Names{"router"});
  }
}

TEST_P(BothDTypes, OnlyFloat32HasASecondOne) {
  const Held held(device(), add("w", {4}));
  Publisher publisher("127.0.0.1:0");
  EXPECT_TRUE(throws<LayoutError>(
      [&] { publisher.add("w", held.tensor(), {.also_serve_as = DType::kFloat16}); },
      {"also_serve_as", "served as float32"}));
}

WW_ON_EACH_DEVICE(BothDTypes);

}  // namespace
}  // namespace weightwire::test
