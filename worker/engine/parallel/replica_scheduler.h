#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <vector>

namespace ballast {

// Runs several bodies one at a time, each until it yields or ends, as coroutines would. They are
// threads because a body yields from deep inside a model's forward or backward pass.
class ReplicaScheduler {
 public:
  // A body that runs by itself needs no thread, and gets one only with `always_threads`.
  explicit ReplicaScheduler(bool always_threads = false);
  ~ReplicaScheduler();

  // Runs body(0) to body(count - 1), in order, again and again. After each lap in which any
  // yielded, calls `between_laps`. The first exception unwinds the others and is rethrown.
  void Run(int count, const std::function<void(int)>& body,
           const std::function<void()>& between_laps);

  // Called by the body whose turn it is.
  void Yield();

 private:
  class Waiter;
  struct Runner;

  void Attempt(const std::function<void()>& action);
  void Serve(Runner& runner);
  bool PassTurn();

  const bool always_threads_;
  std::unique_ptr<Waiter> caller_;
  std::vector<std::unique_ptr<Runner>> runners_;
  // Whose turn it is, or -1 for the caller of Run.
  int current_ = -1;
  const std::function<void()>* between_laps_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace ballast
