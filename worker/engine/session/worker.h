// A worker process: its device, its line to the coordinator, and how it ends.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "worker/engine/session/session.h"

namespace ballast {

struct WorkerSetup {
  // A serialized JobSpec with the training fields that the program supplies.
  std::string spec;
  // Opens the worker's device, in place of the one that the agent assigned.
  std::function<std::unique_ptr<Device>()> open_device;
  // See ProgramInfo.
  bool interpreted = false;
  bool outlives_training = false;
  // With this it trains as the one worker of a job that no coordinator knows, and saves under
  // $BALLAST_HOME. It is recorded, so that a cluster can go on from the checkpoint.
  std::optional<std::vector<std::string>> lone_command;
  // With no cluster: the first Ctrl-C in the loop saves the state, and then throws Interrupted.
  bool save_on_interrupt = false;
};

class Interrupted : public std::exception {};

// In a cluster it must never be destroyed, because threads may be stuck in it.
class Worker {
 public:
  // Opens the device, joins the job and seeds the generators.
  Worker(const WorkerSetup& setup, TrackedModules& modules, TrackedState& rest,
         Generators::Others generators = {});
  ~Worker();

  const Device& device() const { return *device_; }
  // The device, and the parameters' dtype.
  at::TensorOptions options() const;
  Session& session() { return *session_; }

  // As Session's. Once the job has finished, the process may exit in the ordinary way.
  std::optional<StepInfo> Next();

  // In a handler, for what a call on the session has thrown. If this worker is to leave its job, it
  // exits; with no cluster it throws Interrupted or the cause. Anything else is thrown on.
  [[noreturn]] void Rethrow() const;

 private:
  class LeaveOnSignal;

  void SampleMemory(const std::stop_token& stop);
  void ThrowIfEndedEarly(bool finished) const;

  const bool alone_;
  const bool replaying_;
  const bool save_on_interrupt_;
  std::unique_ptr<LeaveOnSignal> signal_;
  const std::unique_ptr<Device> device_;
  std::atomic<int64_t> memory_now_ = 0;
  std::atomic<int64_t> memory_peak_ = 0;
  std::jthread sampler_;
  std::unique_ptr<Runtime> runtime_;
  std::unique_ptr<Session> session_;
};

// In a handler, in a cluster: tells the agent why this worker ends, and exits.
[[noreturn]] void ExitForError();
[[noreturn]] void GiveUp(ExitKind kind, const std::string& cause);
// For an out-of-memory error of the program's own, as in its optimizer. If sharding may mend that,
// it is turned on, and this is no failure.
[[noreturn]] void GiveUpForMemory(const std::string& cause);

// These add an event to the job that this process is in.
void WarnInEvents(const std::string& message);
void EndSameBits(const std::string& reason);

// Flushes the output and exits, without destroying anything.
[[noreturn]] void ExitAtOnce(int status);

}  // namespace ballast
