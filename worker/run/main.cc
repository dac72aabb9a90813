#include "worker/run/main.h"

#include "worker/engine/cpp/entry_points.h"

namespace ballast {

void RunWorker(const std::function<std::unique_ptr<Task>()>& make_task,
               const WorkerOptions& options) {
  v1::JobSpec spec;
  *spec.mutable_training() = options.training;
  RunTask(make_task, {.spec = spec.SerializeAsString(), .open_device = options.open_device});
}

void RunLoop(const std::function<void(Run&)>& program, const WorkerOptions& options) {
  v1::JobSpec spec;
  *spec.mutable_training() = options.training;
  if (!options.training.has_optimizer()) {
    spec.mutable_training()->mutable_optimizer()->set_kind(v1::OPTIMIZER_KIND_PROGRAM);
  }
  RunOwnLoop(program, {.spec = spec.SerializeAsString(),
                       .open_device = options.open_device,
                       .outlives_training = true});
}

}  // namespace ballast
