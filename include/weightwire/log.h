// Where the library's log goes. By default warnings and errors go to stderr; the variable
// WEIGHTWIRE_LOG (debug, info, warning, error or off) sets another level. Thread-safe.
#pragma once

#include <functional>
#include <string_view>

#include "weightwire/export.h"

namespace weightwire {

enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };

/// Called on any thread, one message at a time. It must not call back into the library.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// Sends the log to `sink`, or to stderr again if `sink` is empty.
WEIGHTWIRE_API void set_log_sink(LogSink sink);
WEIGHTWIRE_API void set_log_level(LogLevel level);

}  // namespace weightwire
