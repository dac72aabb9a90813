// A worker's whole life, for any Program.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "worker/engine/device/device.h"
#include "worker/engine/program.h"
#include "worker/interface/settings.h"

namespace ballast {

// Loads the data. It runs once, with the device open.
using ProgramFactory = std::function<std::unique_ptr<Program>(const Settings&, const Device&)>;

struct EngineOptions {
  // A serialized JobSpec with the training fields that the program supplies.
  std::string spec;
  // Opens the worker's device, in place of the one that the agent assigned.
  std::function<std::unique_ptr<Device>()> open_device;
  // See ProgramInfo.
  bool interpreted = false;
  // With no cluster: the first Ctrl-C saves the state, and then throws Interrupted.
  bool save_on_interrupt = false;
};

class Interrupted : public std::exception {};

// The end of a run.
struct Outcome {
  int64_t step = 0;
  Metrics metrics;
  std::string checkpoint;
};

// Joins the job that an agent started this process for. Returns only if the job is finished, and
// otherwise exits the process. What it has made lives on, because threads may be stuck in it.
Outcome RunInCluster(const ProgramFactory& make_program, const EngineOptions& options);

// Trains as the one worker of a job that no coordinator knows, and saves under $BALLAST_HOME.
// Errors reach the caller. `command` is recorded, so that a cluster can go on from the checkpoint.
Outcome RunAlone(const ProgramFactory& make_program, const EngineOptions& options,
                 const std::vector<std::string>& command);

// See RunWorker.
[[noreturn]] void RunTask(const std::function<std::unique_ptr<Task>()>& make_task,
                          const EngineOptions& options = {});

// These add an event to the job that this process is in.
void WarnInEvents(const std::string& message);
void EndSameBits(const std::string& reason);

// Fails the job that this process was started for, with no retry.
[[noreturn]] void FailJob(const std::string& cause);

// Flushes the output and exits, without destroying anything.
[[noreturn]] void ExitAtOnce(int status);

}  // namespace ballast
