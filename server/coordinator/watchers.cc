#include "server/coordinator/watchers.h"

namespace ballast {

bool Watchers::Await(const std::string& subject, absl::Duration timeout,
                     absl::FunctionRef<bool()> done) {
  const absl::Time deadline = absl::Now() + timeout;
  const absl::MutexLock lock(mutex_);
  const auto entry = waiters_.emplace(std::piecewise_construct, std::tie(subject), std::tie());
  Waiter& waiter = entry->second;
  bool result = false;
  do {
    waiter.woken = false;
    mutex_.unlock();
    result = done();
    mutex_.lock();
    while (!result && !waiter.woken && !closed_ &&
           !waiter.signal.WaitWithDeadline(&mutex_, deadline)) {
    }
  } while (!result && waiter.woken && !closed_ && absl::Now() < deadline);
  waiters_.erase(entry);
  return result;
}

void Watchers::Wake(const std::string& subject) {
  const absl::MutexLock lock(mutex_);
  for (auto [entry, end] = waiters_.equal_range(subject); entry != end; ++entry) {
    entry->second.woken = true;
    entry->second.signal.Signal();
  }
}

void Watchers::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
  for (auto& [subject, waiter] : waiters_) waiter.signal.Signal();
}

bool Watchers::closed() const {
  const absl::MutexLock lock(mutex_);
  return closed_;
}

}  // namespace ballast
