#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "worker/engine/data/sample_stream.h"
#include "worker/engine/device/device.h"
#include "worker/engine/program.h"

namespace ballast {

// Loads micro-batches, each by itself so that none is a view into another, and ahead of time when
// told which are coming. Used by one thread at a time.
class Loader {
 public:
  // With no threads, a batch is loaded when it is taken. Floating tensors are widened if `dtype` is
  // float64.
  Loader(const Source& source, SampleStream stream, int threads, const Device& device,
         at::ScalarType dtype);

  // Starts loading these, and forgets any others.
  void Expect(const std::vector<MicroBatch>& batches);

  // The batch, on the device. Throws what the dataset threw.
  Inputs Take(const MicroBatch& batch);

 private:
  using Key = std::pair<int64_t, int64_t>;

  Inputs Load(const MicroBatch& batch) const;
  Inputs LoadChecked(const MicroBatch& batch) const;
  void Work(const std::stop_token& stop);

  const Source& source_;
  const SampleStream stream_;
  const Device& device_;
  const at::ScalarType dtype_;
  bool checked_ = false;
  std::map<Key, std::future<Inputs>> expected_;

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::pair<Key, std::packaged_task<Inputs()>>> queue_;
  std::vector<std::jthread> threads_;
};

}  // namespace ballast
