#include "cli/command.h"

#include <unistd.h>

#include <iostream>

namespace weightwire::cli {
namespace {

constexpr const char* kClearLine = "\r\033[K";

}  // namespace

ProgressLine::ProgressLine() : on_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
  if (on_terminal_) std::cerr << kClearLine;
}

void ProgressLine::show(const std::string& line) {
  if (on_terminal_) {
    std::cerr << kClearLine << line;
    return;
  }
  const std::string phase = line.substr(0, line.find(':'));
  if (phase != phase_) std::cerr << phase << '\n';
  phase_ = phase;
}

}  // namespace weightwire::cli
