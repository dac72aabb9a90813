#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "worker/engine/data/sample_stream.h"
#include "worker/engine/data/source.h"
#include "worker/engine/device/device.h"
#include "worker/interface/settings.h"

namespace ballast {

// Loads micro-batches, each by itself so that none is a view into another, and ahead of time when
// told which are coming. Used by one thread at a time.
class Loader {
 public:
  // With no `loader_workers`, a batch is loaded when it is taken. In float64, floating tensors are
  // widened.
  Loader(const Source& source, const Settings& settings, bool shuffle, const Device& device);

  // How many batches to expect, so that each thread has one to go on with.
  int64_t depth() const { return 2 * std::ssize(threads_); }

  // Starts loading these, in order, and forgets any others.
  void Expect(const std::vector<MicroBatch>& batches);

  // The batch, on the host and only to be read. Throws what the dataset threw.
  Inputs Take(const MicroBatch& batch);

  // See Source::Indices.
  std::vector<int64_t> Indices(const MicroBatch& batch) const;

 private:
  using Key = std::tuple<int64_t, int64_t, bool>;

  static Key KeyOf(const MicroBatch& batch) {
    return {batch.positions.begin, batch.positions.end, batch.again};
  }
  Inputs Load(const MicroBatch& batch) const;
  Inputs LoadChecked(const MicroBatch& batch) const;
  void Work(const std::stop_token& stop);

  const Source& source_;
  const SampleStream stream_;
  const Device& device_;
  const bool widen_;
  bool checked_;
  // What is expected before that. It waits, because the check needs the only load in progress.
  std::vector<MicroBatch> held_back_;
  std::map<Key, std::future<Inputs>> expected_;

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::pair<Key, std::packaged_task<Inputs()>>> queue_;
  std::vector<std::jthread> threads_;
};

// See Device::Upload.
Inputs CopyTo(const Device& device, Inputs inputs);

}  // namespace ballast
