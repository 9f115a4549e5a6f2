// What a checkpoint's names say of its tensors, since the format itself says nothing.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "layout/layout.h"

namespace weightwire {

/// Whether it holds the scales of quantised values, or their zero points or code book.
bool is_named_as_scales(const LogicalTensor& tensor);
bool is_named_as_experts(const LogicalTensor& tensor);

/// Shell-style patterns of the tensors that the model in `folder` keeps in float32 when it is
/// loaded as `dtype`. They go by the `model_type` in its config.json, if there is one.
std::vector<std::string> float32_patterns(const std::filesystem::path& folder, DType dtype);

bool matches_any(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace weightwire
