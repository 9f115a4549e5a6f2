#include <gtest/gtest.h>
#include <torch/utils.h>
#include <weightwire/adapters/libtorch.h>

namespace weightwire::libtorch {
namespace {

struct Model : torch::nn::Module {
  explicit Model(torch::Dtype dtype)
      : weight(register_parameter("weight", torch::randn({70, 30}, dtype).t())),
        bias(register_buffer("bias", torch::randn({8}))),
        cache(register_buffer("cache", torch::randn({4}))) {
    register_parameter("tied", weight);
    register_parameter("absent", {}, /*requires_grad=*/false);
  }

  torch::Tensor weight, bias, cache;
};

TEST(LibTorch, ParametersAreCastAndBuffersAreNot) {
  const Model trainer(torch::kFloat);
  const Model engine(torch::kBFloat16);
  const Weights sent(trainer);
  Weights received(engine);
  received.ignore("cache");
  EXPECT_THROW(received.ignore("cache"), LayoutError);
  Publisher publisher("127.0.0.1:0");
  sent.add_to(publisher, DType::kBFloat16);
  publisher.start();
  Subscriber subscriber(publisher.address());
  received.add_to(subscriber);
  subscriber.start();

  sent.publish(publisher, 0);
  subscriber.sync();
  EXPECT_TRUE(engine.weight.equal(trainer.weight.to(torch::kBFloat16)));
  EXPECT_TRUE(engine.bias.equal(trainer.bias));
  EXPECT_FALSE(engine.cache.equal(trainer.cache));

  engine.weight.set_data(engine.weight.detach().t());
  EXPECT_THROW(received.require_in_place(), LayoutError);
  trainer.weight.set_data(trainer.weight.detach().clone());
  EXPECT_THROW(sent.publish(publisher, 1), LayoutError);
}

TEST(LibTorch, WhatHasNoPlainMemoryIsRefused) {
  for (const torch::Tensor& tensor :
       {torch::Tensor(), torch::eye(2).to_sparse(), torch::empty({2}, torch::kMeta),
        torch::empty({2}, torch::kComplexDouble)}) {
    EXPECT_THROW(view("w", tensor), LayoutError);
  }
}

}  // namespace
}  // namespace weightwire::libtorch
