#include "server/launch/stop_requests.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include "common/daemon.h"

namespace ballast {
namespace {

sigset_t Signals() {
  sigset_t signals = StopSignals();
  sigaddset(&signals, SIGUSR1);
  sigaddset(&signals, SIGUSR2);
  // A blocked signal arrives even if it is ignored, as nohup has this one.
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

}  // namespace

StopRequests::StopRequests(absl::Duration patience, int exit_status) {
  const sigset_t signals = Signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signal(SIGPIPE, SIG_IGN);
  thread_ =
      std::jthread([=, this](const std::stop_token& stop) { Watch(stop, patience, exit_status); });
}

void StopRequests::SetHandler(std::function<void()> on_leave) {
  const absl::MutexLock lock(mutex_);
  on_leave_ = std::move(on_leave);
}

void StopRequests::Watch(const std::stop_token& stop, absl::Duration patience, int exit_status) {
  const sigset_t signals = Signals();
  const timespec period = absl::ToTimespec(absl::Milliseconds(50));
  absl::Time deadline = absl::InfiniteFuture();
  while (!stop.stop_requested()) {
    const int received = sigtimedwait(&signals, nullptr, &period);
    const absl::MutexLock lock(mutex_);
    if ((received > 0 && !on_leave_) || absl::Now() > deadline) _exit(exit_status);
    if (received == SIGUSR1 || received == SIGUSR2) expiring_ = true;
    if (received == SIGINT && interrupted_.exchange(true)) _exit(exit_status);
    // Slurm may send it more than once.
    if ((received == SIGTERM || received == SIGHUP) && !leave_.exchange(true)) {
      deadline = absl::Now() + patience;
      on_leave_();
    }
  }
}

}  // namespace ballast
