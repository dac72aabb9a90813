#include "worker/run/main.h"

#include "worker/engine/session/worker.h"

namespace ballast {

void RunWorker(const std::function<std::unique_ptr<Task>()>& make_task,
               const WorkerOptions& options) {
  v1::JobSpec spec;
  *spec.mutable_training() = options.training;
  RunTask(make_task, {spec.SerializeAsString(), options.open_device});
}

}  // namespace ballast
