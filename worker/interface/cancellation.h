#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

namespace ballast {

// The worker's group cannot go on. Its state is intact, and it may join another.
class GroupBroken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Every wait for peers in one generation goes through its cancellation, so cancelling ends them
// all. It also knows how long they took. Thread-safe.
class Cancellation {
 public:
  using Clock = std::chrono::steady_clock;

  struct Waits {
    bool waiting = false;
    Clock::time_point last_end;
    Clock::duration total{};
  };

  // The first cause stays.
  void Cancel(const std::string& cause);
  bool cancelled() const;
  void ThrowIfCancelled() const;

  // Runs `change`, which may make a wait's condition true.
  void Signal(const std::function<void()>& change);

  // Returns once `done`, or throws GroupBroken. A condition that no Signal announces needs a
  // `poll`. It is then asked without the lock, so one that blocks holds up no cancellation.
  void Await(const std::function<bool()>& done, std::optional<Clock::duration> poll = std::nullopt);

  // For a watchdog: returns once cancelled or `stop`, and says whether cancelled. Not counted as a
  // wait.
  bool Watch(const bool& stop);

  Waits waits() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> cause_;
  Waits waits_;
};

}  // namespace ballast
