#include "layout/narrowed.h"

#include "base/failure.h"

namespace weightwire {
namespace {

bool is_narrow(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

}  // namespace

std::string narrowed_name(const std::string& name, DType dtype) {
  return fmt::format("{} (also served as {})", name, dtype_name(dtype));
}

std::optional<std::string> original_name(const LogicalTensor& tensor) {
  if (!is_narrow(tensor.dtype) || !tensor.name.ends_with(')')) return std::nullopt;
  const std::string suffix = narrowed_name("", tensor.dtype);
  if (!tensor.name.ends_with(suffix)) return std::nullopt;
  return tensor.name.substr(0, tensor.name.size() - suffix.size());
}

std::optional<Shard> narrowed_form(const Shard& shard) {
  const PublishAs& as = shard.as;
  if (!as.also_serve_as) return std::nullopt;
  if (!is_narrow(*as.also_serve_as) ||
      as.serve_as.value_or(shard.tensor.dtype) != DType::kFloat32) {
    fail<LayoutError>(
        {.cause = fmt::format("cannot add '{}': also_serve_as is bfloat16 or float16, for a tensor "
                              "that is served as float32",
                              shard.name.substr(0, kMaxNameBytes)),
         .remedy = "leave it out"});
  }
  std::string name = narrowed_name(shard.name, *as.also_serve_as);
  if (name.size() > kMaxNameBytes) {
    fail<LayoutError>("cannot add '{}': with also_serve_as, a name has {} bytes at most",
                      shard.name.substr(0, kMaxNameBytes),
                      kMaxNameBytes - (name.size() - shard.name.size()));
  }
  // The float32 form refuses what is not finite. An overflow of this one must not stop the engines
  // that take the other.
  return Shard{std::move(name),
               shard.tensor,
               {.global_shape = as.global_shape,
                .offset = as.offset,
                .serve_as = as.also_serve_as,
                .allow_nonfinite = true,
                .experts = as.experts}};
}

}  // namespace weightwire
