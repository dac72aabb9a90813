#include "worker/run/main.h"

#include <iostream>

#include "common/text.h"
#include "common/worker_env.h"
#include "worker/run/worker.h"
#include "worker/train/task_program.h"

namespace ballast {

void RunWorker(const std::function<std::unique_ptr<Task>()>& make_task,
               const WorkerOptions& options) {
  if (GetEnv(kWorkerVariable).empty()) {
    std::cerr
        << "This program is a Ballast worker. Name it in a job's `command`, and start the job "
           "with `ballast run`.\n";
    ExitAtOnce(2);
  }
  RunInCluster(
      [&](const Settings& settings, const Device&) {
        if (settings.optimizer.kind == OptimizerSettings::Kind::kProgram) {
          throw PermanentError("training.optimizer.kind: `program` is for ballast.fit only");
        }
        return AsProgram(make_task());
      },
      options);
  ExitAtOnce(0);
}

}  // namespace ballast
