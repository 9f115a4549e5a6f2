// {fmt}, in the copy that spdlog was built with.
#pragma once

#include <spdlog/fmt/fmt.h>
#if __has_include(<spdlog/fmt/ranges.h>)
#include <spdlog/fmt/ranges.h>  // fmt::join lives here from {fmt} 11
#endif
