#include "worker/interface/cancellation.h"

namespace ballast {

void Cancellation::Cancel(const std::string& cause) {
  Signal([&] {
    if (!cause_) cause_ = cause;
  });
}

bool Cancellation::cancelled() const {
  const std::scoped_lock lock(mutex_);
  return cause_.has_value();
}

void Cancellation::ThrowIfCancelled() const {
  const std::scoped_lock lock(mutex_);
  if (cause_) throw GroupBroken(*cause_);
}

void Cancellation::Signal(const std::function<void()>& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

void Cancellation::Await(const std::function<bool()>& done, std::optional<Clock::duration> poll) {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  waits_.waiting = true;
  if (poll) {
    for (bool over = false; !over && !cause_;) {
      lock.unlock();
      over = done();
      lock.lock();
      if (!over && !cause_) changed_.wait_for(lock, *poll);
    }
  } else {
    changed_.wait(lock, [&] { return cause_ || done(); });
  }
  waits_.waiting = false;
  waits_.last_end = Clock::now();
  waits_.total += waits_.last_end - start;
  // Even if done: an aborted collective completes too, over garbage.
  if (cause_) throw GroupBroken(*cause_);
}

bool Cancellation::Watch(const bool& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return stop || cause_; });
  return cause_.has_value();
}

Cancellation::Waits Cancellation::waits() const {
  const std::scoped_lock lock(mutex_);
  return waits_;
}

}  // namespace ballast
