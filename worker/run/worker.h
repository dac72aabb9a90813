// A worker's whole life, for any Program.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "worker/device/device.h"
#include "worker/program.h"
#include "worker/run/main.h"
#include "worker/train/settings.h"

namespace ballast {

// Loads the data. It runs once, with the device open.
using ProgramFactory = std::function<std::unique_ptr<Program>(const Settings&, const Device&)>;

// The end of a run.
struct Outcome {
  int64_t step = 0;
  Metrics metrics;
  std::string checkpoint;
};

// Joins the job that an agent started this process for. Returns only if the job is finished, and
// otherwise exits the process. What it has made lives on, because threads may be stuck in it.
Outcome RunInCluster(const ProgramFactory& make_program, const WorkerOptions& options);

// Trains as the one worker of a job that no coordinator knows, and saves under $BALLAST_HOME.
// Errors reach the caller. `command` is recorded, so that a cluster can go on from the checkpoint.
Outcome RunAlone(const ProgramFactory& make_program, const WorkerOptions& options,
                 const std::vector<std::string>& command);

// These add an event to the job that this process is in.
void WarnInEvents(const std::string& message);
void EndSameBits(const std::string& reason);

// Fails the job that this process was started for, with no retry.
[[noreturn]] void FailJob(const std::string& cause);

// Flushes the output and exits, without destroying anything.
[[noreturn]] void ExitAtOnce(int status);

}  // namespace ballast
