// probe-worker [NAME[=VALUE]]...: trains the probe task. It takes the task's options, and:
//
//   own-training    supplies the training fields itself
//   children=FILE   starts a child, and a grandchild in a session of its own, and appends their
//   pids

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <fstream>

#include "tests/support/probe_task.h"
#include "worker/run/main.h"

namespace {

void StartChildren(const std::string& pid_file) {
  if (fork() != 0) return;
  if (fork() == 0) setsid();
  std::ofstream(pid_file, std::ios::app) << std::to_string(getpid()) + "\n";
  while (true) pause();
}

}  // namespace

int main(int argc, char** argv) {
  ballast::ProbeOptions probe;
  for (int i = 1; i < argc; ++i) probe.insert(absl::StrSplit(argv[i], absl::MaxSplits('=', 1)));
  if (probe.contains("children")) StartChildren(probe["children"]);

  ballast::WorkerOptions options;
  if (probe.contains("own-training")) {
    options.training.set_global_batch(8);
    options.training.set_steps(5);
    options.training.mutable_optimizer()->set_kind(ballast::v1::OPTIMIZER_KIND_ADAM);
  }
  ballast::RunWorker([&] { return ballast::MakeProbeTask(probe); }, options);
}
