#pragma once

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include <map>
#include <string>

namespace ballast {

// Lets calls wait for a change to one subject, such as a job, without being woken by any other.
class Watchers {
 public:
  // Runs `done` now and after every Wake of the subject, until it returns true, the time is up or
  // Close is called. Returns its last result.
  bool Await(const std::string& subject, absl::Duration timeout, absl::FunctionRef<bool()> done);

  void Wake(const std::string& subject);

  // Ends every wait, now and later.
  void Close();
  bool closed() const;

 private:
  struct Waiter {
    absl::CondVar signal;
    bool woken = false;
  };

  mutable absl::Mutex mutex_;
  std::multimap<std::string, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ballast
