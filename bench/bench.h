// `weightwire bench`. docs/bench.md says what each figure means.
#pragma once

#include <functional>
#include <string>

#include "options.h"
#include "process.h"

namespace weightwire::bench {

using Progress = std::function<void(const std::string& line)>;

/// Forks, so the caller must have no other thread. Returns the report.
Json run(const Options& options, const Progress& progress);

/// The report as a table for people.
std::string format_report(const Json& report);

}  // namespace weightwire::bench
