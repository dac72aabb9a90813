#include "worker/parallel/turns.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

namespace ballast {

struct Turns::Runner {
  std::binary_semaphore turn{0};
  // Empty while the runner is idle. A turn with no body ends the thread.
  std::function<void()> body;
  std::jthread thread;
};

Turns::Turns() = default;

Turns::~Turns() {
  for (const auto& runner : runners_) runner->turn.release();
}

// The first error is kept as it is: on its way up through a Python model it would lose its type.
void Turns::Attempt(const std::function<void()>& action) {
  try {
    if (!error_) action();
  } catch (...) {
    if (!error_) error_ = std::current_exception();
  }
}

void Turns::Serve(Runner& runner) {
  for (runner.turn.acquire(); runner.body; runner.turn.acquire()) {
    at::init_num_threads();
    Attempt(runner.body);
    runner.body = nullptr;
    turn_ended_.release();
  }
}

void Turns::GiveTurn(Runner& runner) {
  current_ = &runner;
  runner.turn.release();
  turn_ended_.acquire();
  current_ = nullptr;
}

void Turns::Run(int count, const std::function<void(int)>& body,
                const std::function<void()>& between_laps) {
  between_laps_ = &between_laps;
  if (count == 1) {
    // Alone, it needs no thread: its lap ends where it yields.
    Attempt([&] { body(0); });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return;
  }
  while (std::ssize(runners_) < count) {
    Runner& runner = *runners_.emplace_back(std::make_unique<Runner>());
    runner.thread = std::jthread([this, &runner] { Serve(runner); });
  }
  const auto runners = std::span(runners_).first(count);
  for (int i = 0; i < count; ++i) runners[i]->body = [&body, i] { body(i); };
  while (true) {
    for (const auto& runner : runners) {
      if (runner->body) GiveTurn(*runner);
    }
    if (std::ranges::none_of(runners, [](const auto& each) { return bool{each->body}; })) break;
    Attempt(between_laps);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Turns::Yield() {
  Runner* const runner = current_;
  if (runner == nullptr) {
    Attempt(*between_laps_);
  } else {
    turn_ended_.release();
    runner->turn.acquire();
  }
  if (error_) throw std::runtime_error("the step was given up");
}

}  // namespace ballast
