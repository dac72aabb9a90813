#include "worker/engine/session/worker.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/util/hash.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <format>
#include <iostream>

#include "common/get_env.h"
#include "common/worker_env.h"

namespace ballast {
namespace {

std::atomic<bool> asked_to_leave = false;
std::atomic<Runtime*> current_runtime = nullptr;
std::atomic<Session*> current_session = nullptr;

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

std::unique_ptr<Device> OpenDevice(const WorkerSetup& setup) {
  if (setup.open_device) return setup.open_device();
  const std::string assigned = GetEnv(kDeviceVariable);
  const bool gpu = setup.lone_command && assigned.empty() ? at::hasCUDA() : assigned == "gpu";
  return gpu ? OpenGpu() : OpenCpu();
}

}  // namespace

// While this lives, the signal asks the worker to leave at a step boundary.
class Worker::LeaveOnSignal {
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

Worker::Worker(const WorkerSetup& setup, TrackedModules& modules, TrackedState& rest,
               Generators::Others generators)
    : alone_(setup.lone_command.has_value()),
      replaying_(alone_ && !GetEnv(kReplayVariable).empty()),
      save_on_interrupt_(setup.save_on_interrupt && !replaying_),
      signal_(alone_ ? nullptr : std::make_unique<LeaveOnSignal>(SIGTERM, /*once=*/false)),
      device_(OpenDevice(setup)),
      sampler_([this](const std::stop_token& stop) { SampleMemory(stop); }) {
  const auto vitals = [this] { return Vitals{memory_now_, memory_peak_, asked_to_leave}; };
  if (setup.lone_command) {
    asked_to_leave = false;
    runtime_ = runtime::StartLocalJob(vitals, *setup.lone_command);
  } else {
    static bool joined = false;
    if (std::exchange(joined, true)) {
      throw PermanentError("a job trains once. Submit a job for each run");
    }
    std::signal(SIGPIPE, SIG_IGN);
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    runtime_ = runtime::ConnectToCluster(vitals);
  }
  try {
    JobInfo job =
        runtime_->Join({.spec = setup.spec,
                        .platform = std::format("{}, LibTorch {} (build {})", device_->Kind(),
                                                TorchVersion(), TorchBuild()),
                        .interpreted = setup.interpreted,
                        .outlives_training = setup.outlives_training});
    ConfigureTorch(job.settings);
    runtime_->SetActivity("loading its data", kForever);  // The coordinator times start-up.
    session_ = std::make_unique<Session>(*device_, *runtime_, std::move(job), modules, rest,
                                         std::move(generators));
    session_->SeedForModel();
  } catch (const std::exception&) {
    if (!alone_) ExitForError();  // Unwinding would destroy it.
    Rethrow();
  }
  current_runtime = runtime_.get();
  if (!alone_) current_session = session_.get();
}

Worker::~Worker() {
  Runtime* own = runtime_.get();
  current_runtime.compare_exchange_strong(own, nullptr);
  Session* session = session_.get();
  current_session.compare_exchange_strong(session, nullptr);
}

at::TensorOptions Worker::options() const {
  return at::TensorOptions(device_->id()).dtype(ParameterType(session_->settings().precision));
}

// Heartbeats do not ask the device, whose allocator can block behind a stuck collective.
void Worker::SampleMemory(const std::stop_token& stop) {
  for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    const MemoryUse memory = device_->Memory();
    memory_peak_ = memory.peak;
    memory_now_ = memory.current;
  }
}

std::optional<StepInfo> Worker::Next() {
  if (save_on_interrupt_ && signal_ == nullptr) {
    signal_ = std::make_unique<LeaveOnSignal>(SIGINT, /*once=*/true);
  }
  std::optional<StepInfo> next = session_->Next();
  if (next) return next;
  sampler_ = {};  // An ordinary exit tears down the device.
  signal_.reset();
  if (alone_) ThrowIfEndedEarly(/*finished=*/true);
  return std::nullopt;
}

void Worker::ThrowIfEndedEarly(bool finished) const {
  const std::string failure = runtime_->LocalFailure();
  if (!failure.empty()) throw std::runtime_error(failure);
  // The rest of the program is for the end of the real run, and may overwrite its results.
  if (replaying_) ExitAtOnce(0);
  if (asked_to_leave || !finished) throw Interrupted();
}

void Worker::Rethrow() const {
  try {
    throw;
  } catch (const Dismissed&) {
    if (alone_) ThrowIfEndedEarly(/*finished=*/false);
    ExitAtOnce(0);
  } catch (const Orphaned& error) {
    if (!alone_) GiveUp(ExitKind::kLeft, error.what());
    throw;
  }
}

void ExitForError() {
  try {
    throw;
  } catch (const Dismissed&) {
    ExitAtOnce(0);
  } catch (const Orphaned& error) {
    GiveUp(ExitKind::kLeft, error.what());
  } catch (const PermanentError& error) {
    GiveUp(ExitKind::kPermanent, error.what());
  } catch (const c10::OutOfMemoryError& error) {
    GiveUpForMemory(MessageOf(error));
  } catch (const std::exception& error) {
    GiveUp(ExitKind::kError, MessageOf(error));
  }
}

void GiveUp(ExitKind kind, const std::string& cause) {
  // The metrics up to the failure are worth having.
  if (Runtime* runtime = current_runtime; runtime != nullptr && kind == ExitKind::kPermanent) {
    runtime->Close();
  }
  std::cerr << (kind == ExitKind::kLeft ? "leaving: " : "error: ") + cause + "\n";
  Session* session = current_session;
  runtime::LeaveExitNote(kind, cause, session != nullptr ? session->state().progress.step : 0);
  ExitAtOnce(1);
}

void GiveUpForMemory(const std::string& cause) {
  Session* session = current_session;
  const std::string problem =
      std::format("the loop does not fit in memory ({:.200})", cause.substr(0, cause.find('\n')));
  if (session == nullptr || !session->AskForSharding(problem)) GiveUp(ExitKind::kError, cause);
  current_runtime.load()->Close();
  GiveUp(ExitKind::kLeft, problem);
}

void WarnInEvents(const std::string& message) {
  if (Runtime* runtime = current_runtime) runtime->Notify(EventKind::kWarning, message);
}

void EndSameBits(const std::string& reason) {
  if (Runtime* runtime = current_runtime) runtime->Notify(EventKind::kSameBitsEnded, reason);
}

void ExitAtOnce(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace ballast
