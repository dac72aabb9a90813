#pragma once

#include <absl/synchronization/mutex.h>

#include <functional>
#include <thread>

namespace ballast {

// Calls `on_expiry`, on a thread of its own, once Reset has not been called for `timeout`. Time in
// which the process was frozen does not count.
class Watchdog {
 public:
  Watchdog(absl::Duration timeout, std::function<void()> on_expiry)
      : thread_([this, timeout, on_expiry = std::move(on_expiry)] {
          const absl::MutexLock lock(mutex_);
          while (!mutex_.AwaitWithTimeout(absl::Condition(&stopping_), timeout / kTicks)) {
            if (++ticks_ == kTicks) on_expiry();
          }
        }) {}

  ~Watchdog() {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }

  void Reset() {
    const absl::MutexLock lock(mutex_);
    ticks_ = 0;
  }

 private:
  static constexpr int kTicks = 20;

  absl::Mutex mutex_;
  int ticks_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace ballast
