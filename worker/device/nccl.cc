#include "worker/device/nccl.h"

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAEvent.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <cstdlib>
#include <mutex>
#include <thread>

#include "worker/task.h"

namespace ballast {
namespace {

using c10d::ProcessGroupNCCL;

constexpr std::chrono::microseconds kPollPeriod{50};

c10::intrusive_ptr<c10d::Backend> Connect(const GroupOptions& options, at::Device device) {
  return ConnectUnlessAlarmed(options.alarm, [options, device] {
    const auto settings = ProcessGroupNCCL::Options::create();
    settings->timeout = options.timeout;
    // Only a communicator that does not block may be aborted safely.
    settings->config.blocking = 0;
    auto backend =
        c10::make_intrusive<ProcessGroupNCCL>(options.store, options.rank, options.size, settings);
    backend->setBoundDeviceId(device);
    backend->eagerConnectSingleDevice(device);
    // That returns before the peers are connected, and an abort must wait for them to be. So the
    // first collective is made here, on the thread that can be abandoned.
    std::vector<at::Tensor> nothing = {at::zeros({1}, device)};
    const auto work = backend->allreduce(nothing);
    while (!work->isCompleted()) {
      if (options.alarm->raised()) backend->abort();
      options.alarm->ThrowIfRaised();
      std::this_thread::sleep_for(kPollPeriod);
    }
    work->wait();
    return backend;
  });
}

// Collectives only order the stream, and the host learns of their outcome in Drain. Meanwhile a
// watchdog aborts the communicator if the alarm is raised, which frees a host that is stuck behind
// one anywhere, in the task's own code too. Kernels then end over garbage, so Drain checks the
// alarm last.
class NcclGroup final : public Group {
 public:
  NcclGroup(const GroupOptions& options, at::Device device)
      : Group(options, device, Connect(options, device)), watchdog_([this] {
          if (!alarm().Watch(closing_)) return;
          const std::scoped_lock lock(launch_mutex_);
          backend()->abort();
        }) {}

  // An abort can hang. The worker then misses its deadline for leaving the group, and is killed.
  ~NcclGroup() override {
    try {
      Drain();
    } catch (const std::exception& error) {
      alarm().Raise(MessageOf(error));
    }
    alarm().Signal([this] { closing_ = true; });
    watchdog_.join();
    newest_.reset();
    try {
      // The aborted kernels must have ended before their tensors' memory is used again.
      c10::cuda::device_synchronize();
      if (!alarm().raised()) backend()->shutdown();
    } catch (const std::exception& error) {
      // If the error is sticky, the next use of the GPU throws it again and ends the worker.
      alarm().Raise(MessageOf(error));
    }
  }

 private:
  Work Launch(const std::function<Work()>& collective) override {
    const std::scoped_lock lock(launch_mutex_);
    alarm().ThrowIfRaised();
    return collective();
  }

  void Await(const Work& work) override {
    work->synchronize();
    // A Work keeps its output alive, so only the newest is kept. They run in order on one stream,
    // and an error is the communicator's, so it speaks for the earlier ones.
    newest_ = work;
  }

  // isCompleted is also true after an error.
  static bool HasSucceeded(const Work& work) {
    if (!work->isCompleted()) return false;
    if (const std::exception_ptr error = work->exception()) std::rethrow_exception(error);
    return true;
  }

  void Drain() override {
    at::cuda::CUDAEvent done;
    done.record();
    std::exception_ptr error;
    alarm().Await(
        [&] {
          try {
            return (!newest_ || HasSucceeded(newest_)) && done.query();
          } catch (const std::exception&) {
            error = std::current_exception();
            return true;
          }
        },
        kPollPeriod);
    newest_.reset();
    if (error) std::rethrow_exception(error);
  }

  Work newest_;
  // NCCL may not be aborted while a thread is inside it.
  std::mutex launch_mutex_;
  bool closing_ = false;
  std::thread watchdog_;
};

}  // namespace

void PrepareNccl() {
  // By default Torch's own watchdog ends the process on an error. With blocking waits it is not
  // started.
  for (const auto& [name, value] :
       {std::pair("TORCH_NCCL_BLOCKING_WAIT", "1"),
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"},
        {"TORCH_NCCL_ENABLE_MONITORING", "0"},
        {"TORCH_NCCL_DUMP_ON_TIMEOUT", "0"},
        // The flight recorder keeps events that only that watchdog retires.
        {"TORCH_NCCL_TRACE_BUFFER_SIZE", "0"},
        {"TORCH_FR_BUFFER_SIZE", "0"},
        // Connect at the start, not inside a step's collectives.
        {"NCCL_RUNTIME_CONNECT", "0"}}) {
    setenv(name, value, /*overwrite=*/1);
  }
  // How long a connection whose peer has died keeps its abandoned thread.
  setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "600", /*overwrite=*/0);
  if (ProcessGroupNCCL::Options::create()->config.size != sizeof(ncclConfig_t)) {
    throw PermanentError(
        "this program was compiled against another NCCL than its LibTorch. Rebuild it with the "
        "version that LibTorch was built with");
  }
}

std::unique_ptr<Group> ConnectNccl(const GroupOptions& options, at::Device device) {
  return std::make_unique<NcclGroup>(options, device);
}

}  // namespace ballast
