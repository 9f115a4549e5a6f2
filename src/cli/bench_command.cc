#include <charconv>
#include <memory>

#include "base/failure.h"
#include "bench.h"
#include "cli/command.h"
#include "net/address.h"
#include "transport/transport.h"

namespace weightwire::cli {
namespace {

// "0.01" or "1%".
double parse_share(const std::string& text) {
  const bool percent = text.ends_with('%');
  const char* end = text.data() + text.size() - (percent ? 1 : 0);
  double value = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (percent) value /= 100;
  if (error == std::errc() && stop == end && value >= 0 && value <= 1) return value;
  fail<UsageError>("--density is '{}'; give a share from 0 to 1, such as 0.01 or 1%", text);
}

}  // namespace

Command add_bench(CLI::App& program) {
  const auto options = std::make_shared<bench::Options>();
  CLI::App* app = program.add_subcommand(
      "bench", "Run a trainer and engines on this host, check every byte, and time the updates");
  const CLI::Validator some_ranks = CLI::Range(1, 64);

  CLI::Option* model = app->add_option("--model", options->model,
                                       "A Hugging Face folder of safetensors files, served as bf16")
                           ->type_name("DIR");
  app->add_option_function<std::string>(
         "--size", [options](const std::string& text) { options->size = parse_size(text); },
         "The size of the built-in model, in bf16")
      ->type_name("SIZE")
      ->default_str("256MiB")
      ->excludes(model);
  CLI::Option* density =
      app->add_option_function<std::string>(
             "--density",
             [options](const std::string& text) { options->density = parse_share(text); },
             "Change this share of the weights at each step, instead of running AdamW")
          ->type_name("SHARE");
  app->add_option("--lr", options->learning_rate, "AdamW's learning rate")
      ->capture_default_str()
      ->excludes(density);
  app->add_option("--trainers", options->trainers, "Trainer ranks")
      ->capture_default_str()
      ->check(some_ranks);
  app->add_option("--engines", options->engines, "Ranks in each replica")
      ->capture_default_str()
      ->check(some_ranks);
  app->add_option("--replicas", options->replicas, "Engine replicas")
      ->capture_default_str()
      ->check(some_ranks);
  app->add_option("--device", options->device,
                  "Where the weights are; by default a GPU if there is one")
      ->transform(CLI::IsMember({"cpu", "cuda"}, CLI::ignore_case));
  app->add_option("--transport", options->transport,
                  fmt::format("auto, {}", fmt::join(transport_names(), " or ")))
      ->type_name("NAME")
      ->capture_default_str();
  app->add_option("--codec", options->codec, "How deltas are coded")
      ->capture_default_str()
      ->check(CLI::IsMember({"fast"}));
  app->add_option("--steps", options->steps, "Updates in each phase")
      ->capture_default_str()
      ->check(CLI::Range(1, 100'000));
  app->add_option("--threads", options->threads,
                  "CPU threads for each rank; by default the cores, 16 at most")
      ->check(CLI::Range(1, 1024));
  app->add_option("--address", options->address, "Where the trainer listens")
      ->type_name("HOST:PORT")
      ->capture_default_str();

  return {app, [options, model] {
            if (*model && options->model.empty()) {
              fail<UsageError>("--model is empty; give a folder");
            }
            if (!(options->learning_rate >= 0 && options->learning_rate <= 1)) {
              fail<UsageError>("--lr is {}; give a rate from 0 to 1, such as 1e-6",
                               options->learning_rate);
            }
            require_transport_choice(options->transport);
            net::Address::parse(options->address);
            ProgressLine progress;
            const Json report =
                bench::run(*options, [&](const std::string& line) { progress.show(line); });
            return Result{report, bench::format_report(report), report.at("exact")};
          }};
}

}  // namespace weightwire::cli
