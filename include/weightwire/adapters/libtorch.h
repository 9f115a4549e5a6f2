// Declares a LibTorch module's tensors. It is all in this header, and needs only LibTorch's own.
#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "weightwire/error.h"
#include "weightwire/publisher.h"
#include "weightwire/subscriber.h"

namespace weightwire::libtorch {

/// Borrows `tensor`'s memory, for add(). Throws a LayoutError that names it `name`.
inline Tensor view(const std::string& name, const at::Tensor& tensor) {
  static const std::vector<std::pair<at::ScalarType, DType>> kTypes = {
      {at::kBFloat16, DType::kBFloat16},
      {at::kHalf, DType::kFloat16},
      {at::kFloat, DType::kFloat32},
      {at::kDouble, DType::kFloat64},
      {at::kFloat8_e4m3fn, DType::kFloat8E4M3FN},
      {at::kFloat8_e4m3fnuz, DType::kFloat8E4M3FNUZ},
      {at::kFloat8_e5m2, DType::kFloat8E5M2},
      {at::kFloat8_e5m2fnuz, DType::kFloat8E5M2FNUZ},
      {at::kChar, DType::kInt8},
      {at::kShort, DType::kInt16},
      {at::kInt, DType::kInt32},
      {at::kLong, DType::kInt64},
      {at::kByte, DType::kUInt8},
      {at::kBool, DType::kBool},
      {at::kComplexFloat, DType::kComplex64}};
  const std::string refusal = "cannot use '" + name + "': ";
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_neg() || tensor.is_conj() || !(tensor.is_cpu() || tensor.is_cuda())) {
    throw LayoutError(refusal + "it is not a dense tensor with memory on a CPU or a GPU");
  }
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs != tensor.scalar_type()) continue;
    return {tensor.data_ptr(), ours, tensor.sizes().vec(), tensor.strides().vec(),
            tensor.is_cuda() ? Device::cuda(tensor.device().index()) : Device::cpu()};
  }
  throw LayoutError(refusal + "it is " + c10::toString(tensor.scalar_type()) +
                    "; view it as an integer type");
}

/// A module's parameters and buffers, under the names that it gives them. It keeps their memory
/// alive, so let it outlive the publisher or subscriber, and the module outlive it. For one thread
/// at a time.
class Weights {
 public:
  /// `prefix` goes before each name, as in "model.".
  explicit Weights(const torch::nn::Module& module, std::string prefix = "")
      : module_(module), prefix_(std::move(prefix)), held_(current()) {}

  /// Leaves out one, such as a rotary cache. Throws LayoutError if there is none of that name.
  void ignore(const std::string& name) {
    if (std::erase_if(held_, [&](const Held& each) { return each.name == name; }) == 0) {
      throw LayoutError("cannot leave out '" + name + "': the module has no such tensor");
    }
    left_out_.insert(name);
  }

  /// `serve_as` casts the float32 parameters. Buffers are not cast.
  void add_to(Publisher& publisher, std::optional<DType> serve_as = {}) const {
    for (const Held& each : held_) {
      const Tensor tensor = view(each.name, each.memory);
      const bool cast = each.is_parameter && tensor.dtype == DType::kFloat32;
      publisher.add(each.name, tensor, {.serve_as = cast ? serve_as : std::nullopt});
    }
  }

  void add_to(Subscriber& subscriber) const {
    for (const Held& each : held_) subscriber.add(each.name, view(each.name, each.memory));
  }

  /// Throws LayoutError if the module has been given other tensors or memory, as by to() or
  /// torch::load().
  void require_in_place() const {
    const std::vector<Held> now = current();
    const auto [was, is] = std::ranges::mismatch(held_, now, [](const Held& a, const Held& b) {
      return a.name == b.name && a.address == b.address && a.memory.sizes() == b.memory.sizes() &&
             a.memory.strides() == b.memory.strides();
    });
    if (was == held_.end() && is == now.end()) return;
    throw LayoutError("'" + (was == held_.end() ? is : was)->name +
                      "' has moved or is new; load and move a module before declaring it");
  }

  /// Publishes, after require_in_place(). On a GPU, pass c10::cuda::getCurrentCUDAStream().
  Ticket publish(Publisher& publisher, std::int64_t step, Stream stream = nullptr) const {
    require_in_place();
    return publisher.publish(step, stream);
  }

 private:
  struct Held {
    std::string name;
    /// An alias, which stays with this memory.
    at::Tensor memory;
    const void* address = nullptr;
    bool is_parameter = false;
  };

  [[nodiscard]] std::vector<Held> current() const {
    std::vector<Held> found;
    for (const bool parameters : {true, false}) {
      for (const auto& item : parameters ? module_.named_parameters() : module_.named_buffers()) {
        const std::string name = prefix_ + item.key();
        if (!item->defined() || left_out_.contains(name)) continue;
        found.push_back({name, item->detach(), view(name, *item).data, parameters});
      }
    }
    return found;
  }

  const torch::nn::Module& module_;
  std::string prefix_;
  std::set<std::string> left_out_;
  std::vector<Held> held_;
};

}  // namespace weightwire::libtorch
