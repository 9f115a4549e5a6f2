// A trainer: example_trainer [HOST:PORT]. Start example_engine beside it.
#include <weightwire/weightwire.h>

#include <iostream>
#include <string>
#include <vector>

namespace ww = weightwire;

namespace {

void optimizer_step(std::vector<float>& weights, int step) {
  for (std::size_t i = step; i < weights.size(); i += 100) weights[i] = static_cast<float>(step);
}

void train(const std::string& address, std::vector<float>& weights) {
  ww::Publisher publisher(address);
  publisher.add("proj.weight", {weights.data(), ww::DType::kFloat32, {1024, 1024}},
                {.serve_as = ww::DType::kBFloat16});
  publisher.start();
  std::cout << publisher.address() << '\n' << std::flush;

  publisher.publish(0).wait(ww::Stage::kLive, ww::Seconds(60), /*min_replicas=*/1);
  for (int step = 1; step <= 10; ++step) {
    optimizer_step(weights, step);
    publisher.publish(step);  // one pass over the weights; sending goes on behind it
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    std::vector<float> weights(std::size_t{1024} * 1024);
    train(argc > 1 ? argv[1] : "127.0.0.1:7420", weights);
  } catch (const ww::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
