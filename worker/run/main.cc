#include "worker/run/main.h"

#include <absl/log/globals.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <torch/version.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <thread>

#include "common/text.h"
#include "common/version.h"
#include "common/worker_env.h"
#include "worker/run/convert.h"
#include "worker/run/session.h"
#include "worker/train/pass_scope.h"

namespace ballast {
namespace {

std::atomic<bool> asked_to_leave = false;

// Nothing is destroyed: threads may be stuck in a back end or a store, and the exit must not wait.
[[noreturn]] void Exit(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  _exit(status);
}

[[noreturn]] void GiveUp(v1::ExitKind kind, const std::string& cause) {
  std::cerr << (kind == v1::EXIT_KIND_LEFT ? "leaving: " : "error: ") + cause + "\n";
  v1::ExitNote note;
  note.set_kind(kind);
  note.set_cause(ValidUtf8(cause.substr(0, 4000)));
  std::ofstream(GetEnv(kExitNoteVariable)) << note.SerializeAsString();
  Exit(1);
}

// Heartbeats read these and not the device, whose allocator can block behind a stuck collective.
std::atomic<int64_t> memory_now = 0;
std::atomic<int64_t> memory_peak = 0;

[[noreturn]] void SampleMemory(const Device& device) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    const MemoryUse memory = device.Memory();
    memory_peak = memory.peak;
    memory_now = memory.current;
  }
}

Link::Options LinkOptions() {
  Link::Options options{GetEnv(kServerVariable), GetEnv(kTokenVariable)};
  int worker = 0;
  if (!absl::SimpleAtoi(GetEnv(kWorkerVariable), &worker)) {
    std::cerr
        << "This program is a Ballast worker. Name it in a job's `command`, and start the job "
           "with `ballast run`.\n";
    Exit(2);
  }
  options.key.set_job_id(GetEnv(kJobVariable));
  options.key.set_worker(worker);
  options.add_to_status = [](v1::WorkerStatus& status) {
    status.set_memory_bytes(memory_now);
    status.set_peak_memory_bytes(memory_peak);
    status.set_wants_to_leave(asked_to_leave);
  };
  return options;
}

// Runs `body`, and turns the way that it ends into the way that the process does.
[[noreturn]] void ExitAfter(const std::function<void()>& body) {
  try {
    body();
  } catch (const Dismissed&) {
    Exit(0);
  } catch (const Orphaned& error) {
    GiveUp(v1::EXIT_KIND_LEFT, error.what());
  } catch (const PermanentError& error) {
    GiveUp(v1::EXIT_KIND_PERMANENT, error.what());
  } catch (const std::exception& error) {
    GiveUp(v1::EXIT_KIND_ERROR, MessageOf(error));
  }
  Exit(0);
}

}  // namespace

void RunWorker(const std::function<std::unique_ptr<Task>()>& make_task,
               const WorkerOptions& options) {
  std::signal(SIGTERM, [](int) { asked_to_leave = true; });
  std::signal(SIGPIPE, SIG_IGN);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // gRPC would log every failed attempt to reconnect into the job's output.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);

  // These outlive any exception, because ExitAfter never returns.
  std::unique_ptr<Device> device;
  std::optional<Link> link;
  std::unique_ptr<Task> task;
  std::optional<Session> session;
  ExitAfter([&] {
    if (options.open_device) {
      device = options.open_device();
    } else {
      device = GetEnv(kDeviceVariable) == "gpu" ? OpenGpu() : OpenCpu();
    }
    std::thread(SampleMemory, std::cref(*device)).detach();
    link.emplace(LinkOptions());
    v1::JoinRequest request;
    *request.mutable_training() = options.training;
    request.set_platform(
        absl::StrCat(device->Kind(), ", LibTorch ", TORCH_VERSION, ", Ballast ", kVersion));
    const absl::StatusOr<v1::JoinResponse> job = link->Join(request);
    if (!job.ok()) throw PermanentError(std::string(job.status().message()));
    ConfigureTorch(ToSettings(job->spec().training()));

    link->Doing("loading its data", absl::InfiniteDuration());  // The coordinator times start-up.
    task = make_task();
    session.emplace(*task, *device, *link, *job, request.platform());
    session->Run();
  });
}

}  // namespace ballast
