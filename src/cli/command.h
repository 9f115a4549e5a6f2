// What the program's subcommands share.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>

namespace weightwire::cli {

using Json = nlohmann::ordered_json;

/// What a subcommand has to say, in both forms.
struct Result {
  Json json;
  std::string text;
  bool ok = true;
};

/// Prints a result to stdout, in the form that was asked for. A subcommand calls it once.
using Print = std::function<void(const Result&)>;

/// A subcommand whose flags have been declared. `run` is called once they are parsed.
struct Command {
  CLI::App* app;
  std::function<void(const Print&)> run;
};

/// Tells people on stderr what is going on: in one line that rewrites itself on a terminal, and
/// otherwise in a line now and then.
class ProgressLine {
 public:
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void show(const std::string& line);

 private:
  bool on_terminal_;
  std::string phase_;
};

Command add_bench(CLI::App& program);
Command add_plan(CLI::App& program);
Command add_publish(CLI::App& program);
Command add_save(CLI::App& program);

}  // namespace weightwire::cli
