#include "worker/engine/session/worker.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/util/hash.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <format>
#include <iostream>
#include <thread>

#include "common/get_env.h"
#include "common/worker_env.h"
#include "worker/engine/session/session.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/engine/train/task_program.h"

namespace ballast {
namespace {

std::atomic<bool> asked_to_leave = false;
std::atomic<Runtime*> current_runtime = nullptr;

// Of the library that is loaded, whose patch release may not be that of the headers.
std::string TorchVersion() {
  const uint64_t version = aoti_torch_abi_version();
  return std::format("{}.{}.{}", version >> 56, (version >> 48) & 0xff, (version >> 40) & 0xff);
}

// Builds of one version differ in their compilers and libraries, as conda's and PyPI's do.
std::string TorchBuild() {
  const std::string config = at::show_config();
  // The rest describes the machine.
  const size_t start = std::min(config.find("Build settings"), config.size());
  return c10::sha1(config.substr(start)).str().substr(0, 8);
}

// While this lives, the signal asks the worker to leave at a step boundary.
class LeaveOnSignal {
 public:
  // With `once`, the next one does what it did before.
  LeaveOnSignal(int signal, bool once) : signal_(signal) {
    struct sigaction action{};
    action.sa_handler = once ? LeaveOnce : Leave;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, &before_);
  }
  LeaveOnSignal(const LeaveOnSignal&) = delete;
  LeaveOnSignal& operator=(const LeaveOnSignal&) = delete;
  ~LeaveOnSignal() { sigaction(signal_, &before_, nullptr); }

 private:
  static void Leave(int /*signal*/) { asked_to_leave = true; }

  static void LeaveOnce(int signal) {
    constexpr std::string_view kText =
        "\nballast: saving after this step. Press Ctrl-C again to stop at once\n";
    asked_to_leave = true;
    sigaction(signal, &before_, nullptr);
    std::ignore = write(STDERR_FILENO, kText.data(), kText.size());
  }

  static inline struct sigaction before_{};
  int signal_;
};

class Worker {
 public:
  using Connect = std::function<std::unique_ptr<Runtime>(std::function<Vitals()>)>;

  Worker(std::unique_ptr<Device> device, const Connect& connect)
      : device_(std::move(device)),
        sampler_([this](const std::stop_token& stop) { SampleMemory(stop); }),
        runtime_(connect([this] { return Vitals{memory_now_, memory_peak_, asked_to_leave}; })) {
    current_runtime = runtime_.get();
  }
  ~Worker() { current_runtime = nullptr; }

  const Runtime& runtime() const { return *runtime_; }

  // Returns when it is dismissed: with the outcome, if the job is finished.
  std::optional<Outcome> Run(const ProgramFactory& make_program, const EngineOptions& options) {
    try {
      JobInfo job =
          runtime_->Join({.spec = options.spec,
                          .platform = std::format("{}, LibTorch {} (build {})", device_->Kind(),
                                                  TorchVersion(), TorchBuild()),
                          .interpreted = options.interpreted});
      ConfigureTorch(job.settings);
      runtime_->SetActivity("loading its data", kForever);  // The coordinator times start-up.
      program_ = make_program(job.settings, *device_);
      if (program_->training_data().size() < 1) throw PermanentError("the training data is empty");
      session_.emplace(*program_, *device_, *runtime_, std::move(job));
      std::optional<LeaveOnSignal> interrupt;
      if (options.save_on_interrupt) interrupt.emplace(SIGINT, /*once=*/true);
      session_->Run();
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
  const std::unique_ptr<Runtime> runtime_;
  std::unique_ptr<Program> program_;
  std::optional<Session> session_;
};

std::unique_ptr<Device> OpenDevice(const EngineOptions& options, bool gpu) {
  if (options.open_device) return options.open_device();
  return gpu ? OpenGpu() : OpenCpu();
}

[[noreturn]] void GiveUp(ExitKind kind, const std::string& cause) {
  std::cerr << (kind == ExitKind::kLeft ? "leaving: " : "error: ") + cause + "\n";
  runtime::LeaveExitNote(kind, cause);
  ExitAtOnce(1);
}

}  // namespace

Outcome RunInCluster(const ProgramFactory& make_program, const EngineOptions& options) {
  const LeaveOnSignal terminate(SIGTERM, /*once=*/false);
  std::signal(SIGPIPE, SIG_IGN);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  static Worker* worker = nullptr;
  try {
    if (worker != nullptr) throw PermanentError("a job trains once. Submit a job for each run");
    worker = new Worker(OpenDevice(options, GetEnv(kDeviceVariable) == "gpu"),
                        runtime::ConnectToCluster);
    if (std::optional<Outcome> outcome = worker->Run(make_program, options)) {
      return *std::move(outcome);
    }
  } catch (const Orphaned& error) {
    GiveUp(ExitKind::kLeft, error.what());
  } catch (const PermanentError& error) {
    GiveUp(ExitKind::kPermanent, error.what());
  } catch (const std::exception& error) {
    GiveUp(ExitKind::kError, MessageOf(error));
  }
  ExitAtOnce(0);
}

Outcome RunAlone(const ProgramFactory& make_program, const EngineOptions& options,
                 const std::vector<std::string>& command) {
  asked_to_leave = false;
  Worker worker(OpenDevice(options, at::hasCUDA()), [&](std::function<Vitals()> vitals) {
    return runtime::StartLocalJob(std::move(vitals), command);
  });
  std::optional<Outcome> outcome = worker.Run(make_program, options);
  const std::string failure = worker.runtime().LocalFailure();
  if (!failure.empty()) throw std::runtime_error(failure);
  if (asked_to_leave || !outcome) throw Interrupted();
  return *std::move(outcome);
}

void RunTask(const std::function<std::unique_ptr<Task>()>& make_task,
             const EngineOptions& options) {
  if (GetEnv(kWorkerVariable).empty()) {
    std::cerr
        << "This program is a Ballast worker. Name it in a job's `command`, and start the job "
           "with `ballast run`.\n";
    ExitAtOnce(2);
  }
  RunInCluster(
      [&](const Settings& settings, const Device&) {
        if (settings.optimizer.kind == OptimizerSettings::Kind::kProgram) {
          throw PermanentError("training.optimizer.kind: `program` is for ballast.fit only");
        }
        return AsProgram(make_task());
      },
      options);
  ExitAtOnce(0);
}

void WarnInEvents(const std::string& message) {
  if (Runtime* runtime = current_runtime) runtime->Notify(EventKind::kWarning, message);
}

void EndSameBits(const std::string& reason) {
  if (Runtime* runtime = current_runtime) runtime->Notify(EventKind::kSameBitsEnded, reason);
}

void FailJob(const std::string& cause) { GiveUp(ExitKind::kPermanent, cause); }

void ExitAtOnce(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace ballast
