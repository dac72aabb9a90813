// What the server's and the agent's main functions share.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include <csignal>
#include <string_view>

namespace ballast {

// SIGTERM and SIGINT.
sigset_t StopSignals();

// Sets up logging, blocks the stop signals for every thread, runs `body`, and returns the exit
// status.
int RunDaemon(std::string_view name, absl::FunctionRef<absl::Status()> body);

void AwaitStopSignal();

// For `--keep-days`, where 0 stands for no limit.
inline absl::Duration DaysOrForever(double days) {
  return days > 0 ? absl::Hours(24 * days) : absl::InfiniteDuration();
}

}  // namespace ballast
