#include "worker/engine/cpp/entry_points.h"

#include <iostream>

#include "common/get_env.h"
#include "common/worker_env.h"
#include "worker/engine/parallel/offloading.h"

namespace ballast {

void RunProgram(WorkerSetup setup, ModuleState& modules,
                const std::function<void(Worker&)>& program) {
  if (!GetEnv(kReplayVariable).empty()) {
    setup.lone_command.emplace();
  } else if (GetEnv(kWorkerVariable).empty()) {
    std::cerr
        << "This program is a Ballast worker. Name it in a job's `command`, and start the job "
           "with `ballast run`.\n";
    ExitAtOnce(2);
  }
  std::optional<Worker> worker;
  try {
    program(worker.emplace(setup, modules, modules));
  } catch (const std::exception&) {
    ExitForError();
  }
  ExitAtOnce(0);
}

LossFunction AsLossFunction(std::function<Loss(const Batch&, int slot)> loss) {
  return {.forward = [loss = std::move(loss)](const Inputs& inputs, int slot) {
    if (OffloadScope::active()) OffloadScope::InstallEngine();
    return loss(inputs.tensors, slot);
  }};
}

}  // namespace ballast
