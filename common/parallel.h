#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace ballast {

// Runs work(lane, index) for each index below `count`, on at most `lanes` threads, the caller's
// among them. After an error or an exception, which is passed on, nothing more is begun.
inline absl::Status ParallelFor(int64_t count, int lanes,
                                absl::FunctionRef<absl::Status(int lane, int64_t index)> work) {
  std::atomic<int64_t> next = 0;
  const auto serve = [&](int lane) {
    absl::Status status;
    try {
      for (int64_t index = 0; status.ok() && (index = next++) < count;) status = work(lane, index);
    } catch (...) {
      next = count;
      throw;
    }
    if (!status.ok()) next = count;
    return status;
  };
  std::vector<std::future<absl::Status>> others;
  for (int lane = 1; lane < std::min<int64_t>(lanes, count); ++lane) {
    others.push_back(std::async(std::launch::async, serve, lane));
  }
  absl::Status status = serve(0);
  for (std::future<absl::Status>& other : others) status.Update(other.get());
  return status;
}

}  // namespace ballast
