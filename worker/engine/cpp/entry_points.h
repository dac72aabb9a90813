// A C++ worker's whole life. See worker/run/main.h.
#pragma once

#include <functional>
#include <memory>

#include "worker/engine/cpp/module_state.h"
#include "worker/engine/session/worker.h"
#include "worker/loop.h"

namespace ballast {

[[noreturn]] void RunTask(const std::function<std::unique_ptr<Task>()>& make_task,
                          const WorkerSetup& setup = {});

[[noreturn]] void RunOwnLoop(const std::function<void(Run&)>& program, const WorkerSetup& setup);

// Runs `program` in the worker that an agent started this process to be, and exits.
[[noreturn]] void RunProgram(WorkerSetup setup, ModuleState& modules,
                             const std::function<void(Worker&)>& program);

// For a C++ model's forward pass, which this lets offload its activations.
LossFunction AsLossFunction(std::function<Loss(const Batch&, int slot)> loss);

}  // namespace ballast
