#include "worker/engine/device/gloo.h"

#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <vector>

// Gloo is linked into LibTorch, but its headers are not shipped, and ProcessGroupGloo.hpp includes
// five of them. The class holds Gloo's objects by pointer only, so the build supplies empty headers
// and these declarations stand in. Nothing here calls them.
//
// If that changes, the build fails: a further header is missing, an abstract class cannot be held
// by value, and a call does not link.
namespace gloo {
class Context {
 public:
  virtual ~Context() = 0;
  void setTimeout(std::chrono::milliseconds timeout);
};
namespace transport {
class Device;
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer() = 0;
};
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace ballast {
namespace {

constexpr size_t kSmallMessageBytes = 64 << 10;

c10::intrusive_ptr<c10d::Backend> Connect(const GroupOptions& options) {
  return ConnectUnlessCancelled(options.cancellation, [options] {
    auto settings = c10d::ProcessGroupGloo::Options::create(options.timeout);
    // LibTorch has filled these in, so they are wrong if the two disagree on the layout.
    TORCH_CHECK(settings->backend == "gloo" && settings->timeout == options.timeout &&
                    settings->devices.empty(),
                "Ballast was built for another PyTorch than this one");
    settings->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(options.address));
    return c10::make_intrusive<c10d::ProcessGroupGloo>(options.store, options.rank, options.size,
                                                       std::move(settings));
  });
}

}  // namespace

GlooGroup::GlooGroup(const GroupOptions& options, at::Device device)
    : Group(options, device, Connect(options)) {}

GlooGroup::~GlooGroup() {
  // Gloo has no abort, and its destructor waits for collectives that are stuck on a frozen peer.
  // Closing at once tells the peers of a broken group, but would cut off a sound one's last
  // message.
  const std::chrono::seconds linger(cancellation().cancelled() ? 0 : 2);
  std::thread([retired = std::move(backend()), linger]() mutable {
    std::this_thread::sleep_for(linger);
    retired.reset();
  }).detach();
}

// Gloo's own goes round a ring. A small message is quicker sent straight to every peer.
Group::Work GlooGroup::StartAllGather(at::Tensor& out, at::Tensor& in) {
  if (in.nbytes() > kSmallMessageBytes) return Group::StartAllGather(out, in);
  at::Tensor copies = in.repeat({size()});
  std::vector<int64_t> equal_splits;
  return backend()->alltoall_base(out, copies, equal_splits, equal_splits);
}

void GlooGroup::Await(const Work& work) {
  const c10::intrusive_ptr<c10::ivalue::Future> future = work->getFuture();
  if (!future->completed()) {
    future->addCallback([cancellation = options().cancellation](
                            c10::ivalue::Future&) { cancellation->Signal([] {}); },
                        /*uses_future=*/false);
    cancellation().Await([&] { return future->completed(); });
  }
  future->waitAndThrow();
}

}  // namespace ballast
