#include "tests/support/sim_memory.h"

#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>

namespace ballast {
namespace {

constexpr int kDevices = 8;
constexpr int kAccounts = 32;

struct Counter {
  std::atomic<int64_t> current;
  std::atomic<int64_t> peak;
};

struct Ledger {
  std::array<std::array<Counter, kDevices>, kAccounts> counters;
  std::array<int64_t, kAccounts> pids;
};

SimOptions settings;
Ledger* ledger = nullptr;
// As with CUDA, a thread that has not chosen a device is on device 0.
thread_local c10::DeviceIndex current_device = 0;

Counter& OwnCounter(int index) { return ledger->counters.at(settings.account).at(index); }

struct Block {
  std::shared_ptr<c10::DataPtr> bytes;
  int64_t size;
  int index;
};

class SimAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const auto size = static_cast<int64_t>(bytes);
    int64_t used = size;
    for (const auto& process : ledger->counters) used += process[current_device].current;
    TORCH_CHECK_WITH(OutOfMemoryError, used <= settings.capacity, "sim:", int{current_device},
                     " is out of memory");
    Counter& counter = OwnCounter(current_device);
    counter.peak = std::max(counter.peak.load(), counter.current += size);
    auto* block = new Block{std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes)),
                            size, current_device};
    return {block->bytes->get(), block, Free, c10::Device(kSim, current_device)};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    std::memcpy(to, from, count);
  }

 private:
  static void Free(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    OwnCounter(block->index).current -= block->size;
  }
};

struct SimGuard final : c10::impl::NoOpDeviceGuardImpl<kSim> {
  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, std::exchange(current_device, device.index())};
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

struct SimHooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

}  // namespace

void InstallSimMemory(const SimOptions& options) {
  settings = options;
  const int file = open(options.ledger.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  TORCH_CHECK(file >= 0 && ftruncate(file, sizeof(Ledger)) == 0, "cannot open ", options.ledger);
  ledger = static_cast<Ledger*>(
      mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  ledger->pids.at(options.account) = getpid();
  // A process that has ended holds no memory.
  for (int account = 0; account < kAccounts; ++account) {
    if (kill(static_cast<pid_t>(ledger->pids[account]), 0) == 0) continue;
    for (Counter& counter : ledger->counters[account]) counter.current = 0;
  }
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kSim, new SimAllocator);
  static const c10::impl::DeviceGuardImplRegistrar kGuard(kSim, new SimGuard);
  at::RegisterPrivateUse1HooksInterface(new SimHooks);
}

MemoryUse SimMemoryUse(int index) { return {OwnCounter(index).current, OwnCounter(index).peak}; }

at::Tensor HostAlias(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  const at::TensorOptions options(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  const auto* block = static_cast<const Block*>(tensor.storage().data_ptr().get_context());
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [bytes = block->bytes](void*) {},
      options);
}

}  // namespace ballast
