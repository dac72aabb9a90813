// ballast-train: the stock worker.

#include <CLI/CLI.hpp>

#include "common/get_env.h"
#include "common/worker_env.h"
#include "worker/engine/cpp/entry_points.h"
#include "worker/interface/runtime.h"
#include "worker/models/classifier.h"

int main(int argc, char** argv) {
  ballast::ClassifierOptions options{.warn = ballast::WarnInEvents};
  CLI::App app("Trains a stock image classifier, as the command of a Ballast job.",
               "ballast-train");
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", ballast::runtime::Version());
  app.add_option("--model", options.model)
      ->required()
      ->check(CLI::IsMember({"mlp", "cnn", "resnet18"}));
  app.add_option("--data", options.data, "A folder of IDX files, or of class folders of images")
      ->required();
  app.add_option("--image-size", options.image_size, "For class folders")
      ->check(CLI::Range(4, 4096));
  app.add_option("--dropout", options.dropout, "For cnn")->check(CLI::Range(0.0, 1.0));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0 || ballast::GetEnv(ballast::kJobVariable).empty()) {
      return app.exit(error) == 0 ? 0 : 2;
    }
    // In a job, this is the job's cause of failure, and no retry will mend it.
    ballast::RunTask([&]() -> std::unique_ptr<ballast::Task> {
      throw ballast::PermanentError(std::string("ballast-train: ") + error.what());
    });
  }
  ballast::RunTask([&] { return ballast::MakeClassifier(options); });
}
