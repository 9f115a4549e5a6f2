#include <algorithm>

#include "compute.h"
#include "cuda/launch.cuh"

namespace weightwire::bench {
namespace {

using cuda::check_call;

constexpr std::uint32_t kThreads = 256;
constexpr std::uint32_t kMostBlocks = 4096;

dim3 grid_for(std::uint64_t items) {
  return dim3(std::clamp(cuda::blocks_for(items, 16 * kThreads), 1U, kMostBlocks));
}

template <class Step>
__global__ void run_elements(std::uint64_t count, const Step step) {
  const std::uint64_t stride = std::uint64_t{gridDim.x} * kThreads;
  for (std::uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += stride) step(i);
}

__global__ void sum_weights(const uint4* weights, std::uint64_t count, unsigned long long* result) {
  const std::uint64_t stride = std::uint64_t{gridDim.x} * kThreads;
  unsigned long long sum = 0;
  for (std::uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += stride) {
    const uint4 words = weights[i];
    const auto first = static_cast<std::uint32_t>(4 * i);
    sum += decode_term(first, words.x) + decode_term(first + 1, words.y) +
           decode_term(first + 2, words.z) + decode_term(first + 3, words.w);
  }
  sum = cuda::sum_over_warp(sum);
  if (threadIdx.x % cuda::kWarp == 0) atomicAdd(result, sum);
}

cuda::OwnedEvent make_timing_event() {
  cudaEvent_t event = nullptr;
  check_call(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreate");
  return cuda::OwnedEvent(event);
}

class CudaCompute final : public Compute {
 public:
  CudaCompute() {
    void* memory = nullptr;
    check_call(cudaMalloc(&memory, sizeof(unsigned long long)), "cudaMalloc");
    result_.reset(static_cast<unsigned long long*>(memory));
  }

  [[nodiscard]] Stream stream() const override { return stream_.get(); }

  double time(const std::function<void()>& enqueue) override {
    check_call(cudaEventRecord(start_.get(), stream()), "cudaEventRecord");
    enqueue();
    check_call(cudaEventRecord(stop_.get(), stream()), "cudaEventRecord");
    finish();
    float milliseconds = 0;
    check_call(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()),
               "cudaEventElapsedTime");
    return milliseconds;
  }

  void for_each(std::uint64_t elements, const ElementStep& step) override {
    std::visit(
        [&](const auto& each) {
          cuda::launch(run_elements<std::decay_t<decltype(each)>>, grid_for(elements), kThreads,
                       stream(), elements, each);
        },
        step);
    finish();
  }

  std::uint64_t decode(std::span<const std::byte> weights) override {
    unsigned long long sum = 0;
    const std::uint64_t count = weights.size() / sizeof(uint4);
    check_call(cudaMemsetAsync(result_.get(), 0, sizeof sum, stream()), "cudaMemsetAsync");
    cuda::launch(sum_weights, grid_for(count), kThreads, stream(),
                 reinterpret_cast<const uint4*>(weights.data()), count, result_.get());
    copy(&sum, result_.get(), sizeof sum);
    finish();
    return sum;
  }

  double fastest_copy(std::byte* to, std::span<const std::byte> from) override {
    // The first may include the GPU's turn from another process.
    const auto once = [&] { return time([&] { copy(to, from.data(), from.size()); }); };
    return std::min(once(), once());
  }

 private:
  struct Free {
    void operator()(void* memory) const { cudaFree(memory); }
  };

  void copy(void* to, const void* from, std::size_t bytes) {
    check_call(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "cudaMemcpyAsync");
  }
  void finish() { check_call(cudaStreamSynchronize(stream()), "cudaStreamSynchronize"); }

  cuda::OwnedStream stream_ = cuda::make_stream();
  cuda::OwnedEvent start_ = make_timing_event();
  cuda::OwnedEvent stop_ = make_timing_event();
  std::unique_ptr<unsigned long long, Free> result_;
};

}  // namespace

std::unique_ptr<Compute> make_cuda_compute(int index) {
  check_call(cudaSetDevice(index), "cudaSetDevice");
  return std::make_unique<CudaCompute>();
}

int count_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

}  // namespace weightwire::bench
