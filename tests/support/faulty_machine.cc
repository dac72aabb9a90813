#include "tests/support/faulty_machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

#include <map>

#include "worker/engine/device/gloo.h"

namespace ballast {
namespace {

Faults& Injected() {
  static Faults faults;
  return faults;
}

class FaultyGroup final : public GlooGroup {
 public:
  using GlooGroup::GlooGroup;
  ~FaultyGroup() override { Injected().Trigger("destroy"); }

 private:
  // Rounds travel as float64, and all that workers agree on outside them begins with an int64.
  at::Tensor Wire(const at::Tensor& tensor) const override {
    if (tensor.scalar_type() == at::kDouble) in_rounds_ = true;
    if (tensor.scalar_type() == at::kLong) in_rounds_ = false;
    return tensor;
  }

  // The buffers are broadcast next to the closing round, and the next read of the device decides
  // the call.
  Work StartBroadcast(at::Tensor& tensor, int root) override {
    closed_ = in_rounds_;
    return Group::StartBroadcast(tensor, root);
  }

  void Drain() override {
    if (std::exchange(closed_, false)) Injected().Trigger("commit");
  }

  mutable bool in_rounds_ = false;
  bool closed_ = false;
};

// Having aborted, it sends garbage until its host next waits for the device. Its peers see no
// error.
class AbortingGroup final : public GlooGroup {
 public:
  using GlooGroup::GlooGroup;

 private:
  bool sends_after_abort() const override { return true; }

  at::Tensor Wire(const at::Tensor& tensor) const override {
    const at::ScalarType type = tensor.scalar_type();
    if (type == at::kLong) bytes_are_ = "agreement";
    if (type == at::kDouble) bytes_are_ = "buffers";
    const std::map<at::ScalarType, std::string> kinds = {
        {at::kByte, bytes_are_}, {at::kDouble, "round"}, {at::kFloat, "buckets"}};
    aborted_ = aborted_ || (kinds.contains(type) && Injected().Fire(kinds.at(type) + ".abort"));
    return aborted_ ? tensor.fill_(3) : tensor;
  }

  void Drain() override {
    if (aborted_) throw std::runtime_error("the communicator was aborted");
  }

  mutable std::string bytes_are_;
  mutable bool aborted_ = false;
};

class FaultyCpu final : public Device {
 public:
  at::Device id() const override { return cpu_->id(); }
  std::string Kind() const override { return cpu_->Kind(); }
  MemoryUse Memory() const override { return cpu_->Memory(); }

  std::unique_ptr<Group> Connect(const GroupOptions& options) const override {
    Injected().Trigger("connect");
    if (options.size == 1) return cpu_->Connect(options);
    if (Injected().Find("like-nccl")) return std::make_unique<AbortingGroup>(options, id());
    return std::make_unique<FaultyGroup>(options, id());
  }

 private:
  std::unique_ptr<Device> cpu_ = OpenCpu();
};

}  // namespace

void InjectMachineFaults(Faults faults) { Injected() = std::move(faults); }

std::unique_ptr<Device> OpenFaultyCpu() { return std::make_unique<FaultyCpu>(); }

}  // namespace ballast

// These take the place of the C library's in this program.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int fsync(int file) {
  ballast::Injected().Trigger("save");
  if (!ballast::Injected().Find("save.full")) return static_cast<int>(syscall(SYS_fsync, file));
  errno = ENOSPC;
  return -1;
}

extern "C" int rename(const char* from, const char* to) noexcept {
  if (const auto list = ballast::Injected().Find("renames")) {
    std::ofstream(*list, std::ios::app) << std::string(to) + "\n";
  }
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

extern "C" int statvfs(const char* path, struct statvfs* info) noexcept {
  const int result = reinterpret_cast<decltype(&statvfs)>(dlsym(RTLD_NEXT, "statvfs"))(path, info);
  if (result == 0 && ballast::Injected().Find("shm.small"))
    info->f_blocks = (64 << 20) / info->f_frsize;
  return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
