#include "common/daemon.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <pthread.h>

#include <iostream>

namespace ballast {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

int RunDaemon(std::string_view name, absl::FunctionRef<absl::Status()> body) {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signal(SIGPIPE, SIG_IGN);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  const absl::Status status = body();
  if (!status.ok()) std::cerr << name << ": " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

void AwaitStopSignal() {
  const sigset_t signals = StopSignals();
  int received = 0;
  sigwait(&signals, &received);
}

}  // namespace ballast
