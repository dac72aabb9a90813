#include "worker/engine/parallel/replica_scheduler.h"

#include <ATen/Parallel.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <semaphore>
#include <stdexcept>
#include <thread>
#include <utility>

namespace ballast {

// A thread that waits for its turn. It wakes on the core of the thread that passes the turn. That
// core is still busy at the time, so the kernel would often queue it behind another worker instead.
class ReplicaScheduler::Waiter {
 public:
  void Assign(pthread_t thread) { thread_ = thread; }

  void Wake() {
    cpu_set_t here{};
    CPU_SET(sched_getcpu(), &here);
    pinned_ = pthread_getaffinity_np(thread_, sizeof allowed_, &allowed_) == 0 &&
              pthread_setaffinity_np(thread_, sizeof here, &here) == 0;
    turn_.release();
  }

  void Wait() {
    turn_.acquire();
    if (pinned_) pthread_setaffinity_np(pthread_self(), sizeof allowed_, &allowed_);
  }

 private:
  std::binary_semaphore turn_{0};
  pthread_t thread_{};
  cpu_set_t allowed_{};
  bool pinned_ = false;
};

struct ReplicaScheduler::Runner {
  Waiter waiter;
  // Empty while the runner is idle. A turn with no body ends the thread.
  std::function<void()> body;
  std::jthread thread;
};

ReplicaScheduler::ReplicaScheduler(bool always_threads)
    : always_threads_(always_threads), caller_(std::make_unique<Waiter>()) {}

ReplicaScheduler::~ReplicaScheduler() {
  for (const auto& runner : runners_) runner->waiter.Wake();
}

// The first error is kept as it is: on its way up through a Python model it would lose its type.
void ReplicaScheduler::Attempt(const std::function<void()>& action) {
  try {
    if (!error_) action();
  } catch (...) {
    if (!error_) error_ = std::current_exception();
  }
}

void ReplicaScheduler::Serve(Runner& runner) {
  for (runner.waiter.Wait(); runner.body; runner.waiter.Wait()) {
    at::init_num_threads();
    Attempt(runner.body);
    runner.body = nullptr;
    if (!PassTurn()) caller_->Wake();
  }
}

// To the next body of this lap that has not ended. Returns whether there is one.
bool ReplicaScheduler::PassTurn() {
  while (++current_ < std::ssize(runners_)) {
    if (Runner& next = *runners_[current_]; next.body) {
      next.waiter.Wake();
      return true;
    }
  }
  current_ = -1;
  return false;
}

void ReplicaScheduler::Run(int count, const std::function<void(int)>& body,
                           const std::function<void()>& between_laps) {
  between_laps_ = &between_laps;
  if (count == 1 && !always_threads_) {
    // Its lap ends where it yields.
    Attempt([&] { body(0); });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return;
  }
  while (std::ssize(runners_) < count) {
    Runner& runner = *runners_.emplace_back(std::make_unique<Runner>());
    runner.thread = std::jthread([this, &runner] { Serve(runner); });
    runner.waiter.Assign(runner.thread.native_handle());
  }
  caller_->Assign(pthread_self());
  for (int i = 0; i < count; ++i) runners_[i]->body = [&body, i] { body(i); };
  while (PassTurn()) {
    caller_->Wait();
    if (std::ranges::any_of(runners_, [](const auto& each) { return bool{each->body}; })) {
      Attempt(between_laps);
    }
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ReplicaScheduler::Yield() {
  if (current_ < 0) {
    Attempt(*between_laps_);
  } else {
    Waiter& mine = runners_[current_]->waiter;
    if (!PassTurn()) caller_->Wake();
    mine.Wait();
  }
  if (error_) throw std::runtime_error("the step was given up");
}

}  // namespace ballast
