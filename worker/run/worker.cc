#include "worker/run/worker.h"

#include <ATen/Context.h>
#include <absl/log/globals.h>
#include <absl/strings/str_cat.h>
#include <torch/version.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <thread>

#include "common/files.h"
#include "common/text.h"
#include "common/version.h"
#include "common/worker_env.h"
#include "worker/membership/local_coordinator.h"
#include "worker/run/convert.h"
#include "worker/run/session.h"
#include "worker/run/store_check.h"
#include "worker/train/pass_scope.h"

namespace ballast {
namespace {

std::atomic<bool> asked_to_leave = false;
std::atomic<CoordinatorClient*> current_coordinator = nullptr;

class Worker {
 public:
  Worker(std::unique_ptr<Device> device, std::shared_ptr<CoordinatorStub> stub, v1::WorkerKey key)
      : device_(std::move(device)),
        sampler_([this](const std::stop_token& stop) { SampleMemory(stop); }),
        coordinator_({std::move(stub), std::move(key), [this](v1::WorkerStatus& status) {
                        status.set_memory_bytes(memory_now_);
                        status.set_peak_memory_bytes(memory_peak_);
                        status.set_wants_to_leave(asked_to_leave);
                      }}) {
    current_coordinator = &coordinator_;
  }
  ~Worker() { current_coordinator = nullptr; }

  // Returns when it is dismissed: with the outcome, if the job is finished.
  std::optional<Outcome> Run(const ProgramFactory& make_program, const v1::Training& training) {
    v1::JoinRequest request;
    *request.mutable_training() = training;
    request.set_platform(
        absl::StrCat(device_->Kind(), ", LibTorch ", TORCH_VERSION, ", Ballast ", kVersion));
    try {
      const absl::StatusOr<v1::JoinResponse> job = coordinator_.Join(request);
      if (!job.ok()) throw PermanentError(std::string(job.status().message()));
      CheckStoreIsShared(coordinator_, request, *job);
      const Settings settings = ToSettings(job->spec().training());
      ConfigureTorch(settings);
      coordinator_.SetActivity("loading its data",
                               absl::InfiniteDuration());  // The coordinator times start-up.
      program_ = make_program(settings, *device_);
      if (program_->training_data().size() < 1) throw PermanentError("the training data is empty");
      session_.emplace(*program_, *device_, coordinator_, *job, request.platform()).Run();
    } catch (const Dismissed&) {
      sampler_ = {};  // The program may now exit in the ordinary way, which tears down the device.
      if (session_) return session_->outcome();
    }
    return std::nullopt;
  }

 private:
  // Heartbeats do not ask the device, whose allocator can block behind a stuck collective.
  void SampleMemory(const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
      const MemoryUse memory = device_->Memory();
      memory_peak_ = memory.peak;
      memory_now_ = memory.current;
    }
  }

  const std::unique_ptr<Device> device_;
  std::atomic<int64_t> memory_now_ = 0;
  std::atomic<int64_t> memory_peak_ = 0;
  std::jthread sampler_;
  CoordinatorClient coordinator_;
  std::unique_ptr<Program> program_;
  std::optional<Session> session_;
};

std::unique_ptr<Device> OpenDevice(const WorkerOptions& options, bool gpu) {
  if (options.open_device) return options.open_device();
  return gpu ? OpenGpu() : OpenCpu();
}

[[noreturn]] void GiveUp(v1::ExitKind kind, const std::string& cause) {
  std::cerr << (kind == v1::EXIT_KIND_LEFT ? "leaving: " : "error: ") + cause + "\n";
  v1::ExitNote note;
  note.set_kind(kind);
  note.set_cause(ValidUtf8(cause.substr(0, 4000)));
  std::ofstream(GetEnv(kExitNoteVariable)) << note.SerializeAsString();
  ExitAtOnce(1);
}

}  // namespace

Outcome RunInCluster(const ProgramFactory& make_program, const WorkerOptions& options) {
  std::signal(SIGTERM, [](int) { asked_to_leave = true; });
  std::signal(SIGPIPE, SIG_IGN);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // gRPC would log every failed attempt to reconnect into the job's output.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  static Worker* worker = nullptr;
  try {
    if (worker != nullptr) throw PermanentError("a job trains once. Submit a job for each run");
    v1::WorkerKey key;
    key.set_job_id(GetEnv(kJobVariable));
    key.set_worker(std::stoi(GetEnv(kWorkerVariable)));
    // First, because it sets variables, which is safe only before gRPC has started its threads.
    std::unique_ptr<Device> device = OpenDevice(options, GetEnv(kDeviceVariable) == "gpu");
    worker = new Worker(std::move(device),
                        DialCoordinator(GetEnv(kServerVariable), GetEnv(kTokenVariable)), key);
    if (std::optional<Outcome> outcome = worker->Run(make_program, options.training)) {
      return *std::move(outcome);
    }
  } catch (const Orphaned& error) {
    GiveUp(v1::EXIT_KIND_LEFT, error.what());
  } catch (const PermanentError& error) {
    GiveUp(v1::EXIT_KIND_PERMANENT, error.what());
  } catch (const std::exception& error) {
    GiveUp(v1::EXIT_KIND_ERROR, MessageOf(error));
  }
  ExitAtOnce(0);
}

Outcome RunAlone(const ProgramFactory& make_program, const WorkerOptions& options,
                 const std::vector<std::string>& command) {
  v1::JoinResponse job;
  job.mutable_spec()->set_name("alone-" + RandomHex(8));
  for (const std::string& word : command) job.mutable_spec()->add_command(ValidUtf8(word));
  job.set_directory(ValidUtf8(std::filesystem::current_path().string()));
  job.set_checkpoint_folder(BallastHome() / "checkpoints" / job.spec().name());
  job.set_coordinator_patience_seconds(std::numeric_limits<double>::infinity());
  const auto local = std::make_shared<LocalCoordinator>(std::move(job));
  Worker worker(OpenDevice(options, at::hasCUDA()), local, {});
  std::optional<Outcome> outcome = worker.Run(make_program, options.training);
  if (!outcome || !local->failure().empty()) throw std::runtime_error(local->failure());
  return *std::move(outcome);
}

void WarnInEvents(const std::string& message) {
  if (CoordinatorClient* coordinator = current_coordinator)
    coordinator->Notify(v1::EVENT_KIND_WARNING, message);
}

void EndSameBits(const std::string& reason) {
  if (CoordinatorClient* coordinator = current_coordinator)
    coordinator->Notify(v1::EVENT_KIND_SAME_BITS_ENDED, reason);
}

void FailJob(const std::string& cause) { GiveUp(v1::EXIT_KIND_PERMANENT, cause); }

void ExitAtOnce(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace ballast
