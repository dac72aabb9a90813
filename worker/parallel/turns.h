#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <semaphore>
#include <thread>
#include <vector>

namespace ballast {

// Runs several bodies one at a time, each until it yields or ends, as coroutines would. They are
// threads because a body yields from deep inside a model's forward or backward pass.
class Turns {
 public:
  Turns();
  ~Turns();

  // Runs body(0) to body(count - 1), in order, again and again. After each lap in which any
  // yielded, calls `between_laps`. The first exception unwinds the others and is rethrown.
  void Run(int count, const std::function<void(int)>& body,
           const std::function<void()>& between_laps);

  // Called by the body whose turn it is.
  void Yield();

 private:
  struct Runner;

  void Attempt(const std::function<void()>& action);
  void Serve(Runner& runner);
  void GiveTurn(Runner& runner);

  std::vector<std::unique_ptr<Runner>> runners_;
  std::binary_semaphore turn_ended_{0};
  Runner* current_ = nullptr;
  const std::function<void()>* between_laps_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace ballast
