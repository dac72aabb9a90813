#include "worker/data/loader.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

namespace ballast {

Loader::Loader(const Dataset& dataset, SampleStream stream, int threads, const Device& device,
               at::ScalarType dtype)
    : dataset_(dataset), stream_(stream), device_(device), dtype_(dtype) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
  }
}

Batch Loader::Load(Share range) const {
  Batch batch = dataset_.Load(stream_.Range(range));
  for (at::Tensor& tensor : batch) {
    if (dtype_ == at::kDouble && tensor.is_floating_point()) tensor = tensor.to(at::kDouble);
    // An expanded tensor cannot be pinned. Every device gets the same layout.
    if (!tensor.is_non_overlapping_and_dense()) tensor = tensor.contiguous();
    if (device_.id().is_cuda()) tensor = tensor.pin_memory();
  }
  return batch;
}

// A draw from the global generator on a loader's thread would race with the replicas' own.
Batch Loader::LoadChecked(Share range) const {
  const at::Generator& generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor before = generator.get_state();
  Batch batch = Load(range);
  if (!before.equal(generator.get_state())) {
    throw PermanentError(
        "Dataset::Load draws from Torch's global generator, so its batches would depend on timing. "
        "Make a generator from each Sample's seed");
  }
  return batch;
}

void Loader::Expect(const std::vector<Share>& ranges) {
  if (threads_.empty() || !checked_) return;
  std::map<Key, std::future<Batch>> earlier = std::exchange(expected_, {});
  const std::scoped_lock lock(mutex_);
  for (const Share range : ranges) {
    const Key key(range.begin, range.end);
    if (expected_.insert(earlier.extract(key)).inserted) continue;
    queue_.emplace_back(key, [this, range] { return Load(range); });
    expected_[key] = queue_.back().second.get_future();
  }
  std::erase_if(queue_, [&](const auto& work) { return earlier.contains(work.first); });
  has_work_.notify_all();
}

Batch Loader::Take(Share range) {
  auto started = expected_.extract({range.begin, range.end});
  Batch batch;
  if (!started.empty()) {
    batch = started.mapped().get();
  } else {
    batch = std::exchange(checked_, true) ? Load(range) : LoadChecked(range);
  }
  for (at::Tensor& tensor : batch) {
    tensor = tensor.to(device_.id(), tensor.scalar_type(), /*non_blocking=*/true);
  }
  return batch;
}

void Loader::Work(const std::stop_token& stop) {
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [this] { return !queue_.empty(); }) && !stop.stop_requested()) {
    std::packaged_task<Batch()> work = std::move(queue_.front().second);
    queue_.pop_front();
    lock.unlock();
    work();
    lock.lock();
  }
}

}  // namespace ballast
