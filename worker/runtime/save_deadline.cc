#include "worker/runtime/save_deadline.h"

#include <absl/cleanup/cleanup.h>
#include <absl/synchronization/notification.h>

#include <thread>

#include "checkpoint/catalog.h"

namespace ballast {

void SaveDeadline::Extend() {
  const absl::MutexLock lock(mutex_);
  last_progress_ = absl::Now();
}

absl::Time SaveDeadline::last_progress() const {
  const absl::MutexLock lock(mutex_);
  return last_progress_;
}

bool SaveDeadline::passed() const { return absl::Now() > last_progress() + timeout_; }

absl::Status SaveDeadline::ShowWhile(Store& store, int rank,
                                     const std::function<absl::Status()>& write) {
  absl::Notification written;
  const std::jthread marker([&, shown = last_progress()]() mutable {
    std::string mark;
    // If the store refuses these, the peers time out, as they should.
    const auto replace = [&](std::string next) {
      if (!next.empty()) store.Put(next, {}).IgnoreError();
      if (!mark.empty()) store.Delete(mark).IgnoreError();
      mark = std::move(next);
    };
    for (int count = 0; !written.WaitForNotificationWithTimeout(period()); ++count) {
      const absl::Time latest = last_progress();
      if (std::exchange(shown, latest) != latest) replace(ProgressMarkName(rank, count));
    }
    replace("");
  });
  const absl::Cleanup stop = [&] { written.Notify(); };
  return write();
}

void SaveDeadline::WatchPeers(Store& store) {
  if (absl::Now() < std::max(last_look_, last_progress()) + period()) return;
  last_look_ = absl::Now();
  const absl::StatusOr<std::vector<std::string>> names = store.List();
  if (names.ok() && std::exchange(seen_, *names) != *names) Extend();
}

}  // namespace ballast
