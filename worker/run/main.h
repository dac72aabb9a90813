#pragma once

#include <functional>
#include <memory>

#include "ballast/v1/spec.pb.h"
#include "worker/loop.h"
#include "worker/task.h"

namespace ballast {

class Device;

struct WorkerOptions {
  // Training fields that the program supplies. The job spec's win.
  v1::Training training;
  // Opens the worker's device, in place of the one that the agent assigned.
  std::function<std::unique_ptr<Device>()> open_device;
};

// A worker's whole life: joins the job that the agent started it for, trains the task, and exits
// the process. `make_task` loads the data. It runs once, with the device open, and may throw.
[[noreturn]] void RunWorker(const std::function<std::unique_ptr<Task>()>& make_task,
                            const WorkerOptions& options = {});

// The same for a loop of your own. `program` runs once, with the device open and the generators
// seeded. What it does after its loop is part of the job.
[[noreturn]] void RunLoop(const std::function<void(Run&)>& program,
                          const WorkerOptions& options = {});

}  // namespace ballast
