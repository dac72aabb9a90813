#include "tests/support/countdown.h"

#include <csignal>
#include <fstream>

#include "worker/engine/device/gloo.h"

namespace ballast {
namespace {

struct Countdown {
  int points = -1;
  std::string file;
  bool awaits_group = false;
};

Countdown& Current() {
  static Countdown countdown;
  return countdown;
}

class CountdownGroup final : public GlooGroup {
 public:
  using GlooGroup::GlooGroup;

 private:
  Work Launch(const std::function<Work()>& collective) override {
    CountDown("before an exchange");
    Work work = collective();
    CountDown("in an exchange");
    return work;
  }
};

class CountdownCpu final : public Device {
 public:
  at::Device id() const override { return cpu_->id(); }
  std::string Kind() const override { return cpu_->Kind(); }
  MemoryUse Memory() const override { return cpu_->Memory(); }

  std::unique_ptr<Group> Connect(const GroupOptions& options) const override {
    Current().awaits_group = false;
    if (options.size == 1) return cpu_->Connect(options);
    return std::make_unique<CountdownGroup>(options, id());
  }

 private:
  std::unique_ptr<Device> cpu_ = OpenCpu();
};

}  // namespace
}  // namespace ballast

ballast::Device* OpenCountdownCpu() { return new ballast::CountdownCpu; }

void StartCountdown(int points, const char* file) { ballast::Current() = {points, file}; }

void PauseCountdownUntilNextGroup() { ballast::Current().awaits_group = true; }

void CountDown(const char* point) {
  ballast::Countdown& countdown = ballast::Current();
  if (countdown.points < 0 || countdown.awaits_group) return;
  if (--countdown.points >= 0) return;
  std::ofstream(countdown.file) << point;
  raise(SIGKILL);
}
