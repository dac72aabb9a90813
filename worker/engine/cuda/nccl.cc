#include "worker/engine/cuda/nccl.h"

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/version.h>

#define BALLAST_NCCL2 (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 216)
#if BALLAST_NCCL2
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#else
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "worker/engine/cuda/hidden_oom.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

#if BALLAST_NCCL2
using c10d::nccl2::ProcessGroupNCCL;
#else
using c10d::ProcessGroupNCCL;
#endif

constexpr std::chrono::microseconds kPollPeriod{50};
// How many collectives the host may be ahead of the device. With CUDA's launch queue full, it would
// block inside NCCL, where it cannot be aborted.
constexpr size_t kMostAhead = 8;
// Per peer: large enough to use every channel.
constexpr int64_t kWarmUpBytes = 2 << 20;

c10::intrusive_ptr<c10d::Backend> Connect(const GroupOptions& options, at::Device device) {
  return ConnectUnlessCancelled(options.cancellation, [options, device] {
    const auto settings = ProcessGroupNCCL::Options::create();
    settings->timeout = options.timeout;
    // Only a communicator that does not block may be aborted safely.
    settings->config.blocking = 0;
    auto backend =
        c10::make_intrusive<ProcessGroupNCCL>(options.store, options.rank, options.size, settings);
    backend->setBoundDeviceId(device);
    backend->eagerConnectSingleDevice(device);
    const auto await = [&](const c10::intrusive_ptr<c10d::Work>& work) {
      while (!work->isCompleted()) {
        if (options.cancellation->cancelled()) backend->abort();
        options.cancellation->ThrowIfCancelled();
        std::this_thread::sleep_for(kPollPeriod);
      }
      work->wait();
    };
    // NCCL finishes connecting in the first collective of each kind, and cannot be aborted
    // meanwhile. So those are made here, on the thread that can be abandoned.
    std::vector<at::Tensor> one = {at::zeros({1}, device)};
    await(backend->allreduce(one));
    const int64_t each = kWarmUpBytes / std::max(1, options.size / 8);
    at::Tensor out = at::zeros({options.size * each}, at::TensorOptions(device).dtype(at::kByte));
    at::Tensor in = at::zeros_like(out);
    std::vector<int64_t> splits(options.size, each);
    await(backend->alltoall_base(out, in, splits, splits));
    return backend;
  });
}

// Collectives only order the stream, and the host learns of their outcome in Drain. Meanwhile a
// watchdog aborts the communicator on cancellation, which frees a host that is stuck behind
// one anywhere, in the task's own code too. Kernels then end over garbage, so Drain checks the
// cancellation last.
class NcclGroup final : public Group {
 public:
  NcclGroup(const GroupOptions& options, at::Device device)
      : Group(options, device, Connect(options, device)),
        hidden_(device.index()),
        watchdog_(&NcclGroup::AbortWhenCancelled, this),
        observer_([this](const std::stop_token& stop) { ObserveWaits(stop); }) {}

  // An abort can hang. The worker then misses its deadline for leaving the group, and is killed.
  ~NcclGroup() override {
    CancelOnError([this] { Drain(); });
    cancellation().Signal([this] { closing_ = true; });
    watchdog_.join();
    newest_.reset();
    // If an error here is sticky, the next use of the GPU throws it again and ends the worker.
    CancelOnError([this] {
      // The aborted kernels must have ended before their tensors' memory is used again.
      c10::cuda::device_synchronize();
      if (!cancellation().cancelled()) backend()->shutdown();
    });
  }

 private:
  using Event = std::shared_ptr<at::cuda::CUDAEvent>;

  void CancelOnError(const std::function<void()>& action) const {
    try {
      action();
    } catch (const std::exception& error) {
      cancellation().Cancel(MessageOf(error));
    }
  }

  void AbortWhenCancelled() {
    if (!cancellation().Watch(closing_)) return;
    const std::scoped_lock lock(launch_mutex_);
    CancelOnError([this] { backend()->abort(); });
  }

  // The host may be blocked behind a collective anywhere, as in the task's own item(). This makes
  // that count as waiting for peers, so that the worker is not taken for the one that hangs.
  void ObserveWaits(const std::stop_token& stop) {
    while (!stop.stop_requested() && !cancellation().cancelled()) {
      const Event event = latest_.load();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      CancelOnError([&] {
        if (event != nullptr && event == latest_.load() && !event->query())
          AwaitEvent(*event, nullptr);
      });
    }
  }

  // isCompleted is also true after an error.
  static bool HasSucceeded(const Work& work) {
    if (!work->isCompleted()) return false;
    if (const std::exception_ptr error = work->exception()) std::rethrow_exception(error);
    return true;
  }

  void AwaitEvent(const at::cuda::CUDAEvent& event, const Work& work) const {
    std::exception_ptr error;
    const auto done = [&] {
      try {
        return (!work || HasSucceeded(work)) && event.query();
      } catch (const std::exception&) {
        error = std::current_exception();
        return true;
      }
    };
    cancellation().Await(done, kPollPeriod);
    if (error) std::rethrow_exception(error);
  }

  Work Launch(const std::function<Work()>& collective) override {
    for (; ahead_.size() > kMostAhead; ahead_.pop_front()) {
      if (!ahead_.front()->query()) AwaitEvent(*ahead_.front(), nullptr);
    }
    const std::scoped_lock lock(launch_mutex_);
    cancellation().ThrowIfCancelled();
    return collective();
  }

  void Await(const Work& work) override {
    work->synchronize();
    ahead_.emplace_back(std::make_shared<at::cuda::CUDAEvent>())->record();
    latest_ = ahead_.back();
    // A Work keeps its output alive, so only the newest is kept. They run in order on one stream,
    // and an error is the communicator's, so it speaks for the earlier ones.
    newest_ = work;
  }

  void Drain() override {
    at::cuda::CUDAEvent done;
    done.record();
    AwaitEvent(done, std::exchange(newest_, nullptr));
    hidden_.Check();
  }

  // NCCL's own stream waits for the current one only, and still runs collectives in their order.
  void OnSideStream(const std::function<void()>& action) override {
    const c10::cuda::CUDAStreamGuard guard(side_stream_);
    action();
  }

  // An aborted kernel leaves its waits and goes on, so a peer in its host gets stale data.
  bool sends_after_abort() const override { return true; }

  HiddenOutOfMemory hidden_;
  const c10::cuda::CUDAStream side_stream_ =
      c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device().index());
  Work newest_;
  // Each is recorded just after a collective.
  std::deque<Event> ahead_;
  std::atomic<Event> latest_;
  // NCCL may not be aborted while a thread is inside it.
  std::mutex launch_mutex_;
  bool closing_ = false;
  std::thread watchdog_;
  std::jthread observer_;
};

}  // namespace

void CheckNcclVersion() {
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
