#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include <atomic>
#include <functional>
#include <thread>

namespace ballast {

// The signals to one launch. A thread takes them, so they work even while the store hangs.
class StopRequests {
 public:
  // Make it before any other thread starts. If the process outlives SIGTERM by `patience`, it is
  // ended with `exit_status`.
  StopRequests(absl::Duration patience, int exit_status);

  // `on_leave` runs on the thread. While there is none, each of the signals ends the process.
  void SetHandler(std::function<void()> on_leave);

  // SIGTERM or SIGHUP: this node is to leave.
  bool leave() const { return leave_; }
  // SIGUSR1 or SIGUSR2: the allocation is about to end.
  bool expiring() const { return expiring_; }
  // Ctrl-C. A second one ends the process.
  bool interrupted() const { return interrupted_; }

 private:
  void Watch(const std::stop_token& stop, absl::Duration patience, int exit_status);

  absl::Mutex mutex_;
  std::function<void()> on_leave_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> leave_ = false;
  std::atomic<bool> expiring_ = false;
  std::atomic<bool> interrupted_ = false;
  std::jthread thread_;
};

}  // namespace ballast
