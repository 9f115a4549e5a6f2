// PublishAs::also_serve_as is a second logical tensor on the same memory, under a name that engines
// never see. The catalog routes an engine to it by the dtype that the engine declares.
#pragma once

#include <optional>
#include <string>

#include "layout/shard.h"

namespace weightwire {

std::string narrowed_name(const std::string& name, DType dtype);

/// The name of the tensor that `tensor` is the narrowed form of, if it is one.
std::optional<std::string> original_name(const LogicalTensor& tensor);

/// The second declaration that `shard` asks for, if it does. Throws LayoutError.
std::optional<Shard> narrowed_form(const Shard& shard);

}  // namespace weightwire
