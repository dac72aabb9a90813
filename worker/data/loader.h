#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "worker/data/sample_stream.h"
#include "worker/device/device.h"

namespace ballast {

// Loads micro-batches, each by itself so that none is a view into another, and ahead of time when
// told which are coming. Used by one thread at a time.
class Loader {
 public:
  // With no threads, a batch is loaded when it is taken. Floating tensors are widened if `dtype` is
  // float64.
  Loader(const Dataset& dataset, SampleStream stream, int threads, const Device& device,
         at::ScalarType dtype);

  // Starts loading these ranges of the stream, and forgets any others.
  void Expect(const std::vector<Share>& ranges);

  // The batch, on the device. Throws what the dataset threw.
  Batch Take(Share range);

 private:
  using Key = std::pair<int64_t, int64_t>;

  Batch Load(Share range) const;
  Batch LoadChecked(Share range) const;
  void Work(const std::stop_token& stop);

  const Dataset& dataset_;
  const SampleStream stream_;
  const Device& device_;
  const at::ScalarType dtype_;
  bool checked_ = false;
  std::map<Key, std::future<Batch>> expected_;

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::pair<Key, std::packaged_task<Batch()>>> queue_;
  std::vector<std::jthread> threads_;
};

}  // namespace ballast
