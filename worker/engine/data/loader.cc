#include "worker/engine/data/loader.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

namespace ballast {

Loader::Loader(const Source& source, const Settings& settings, bool shuffle, const Device& device)
    : source_(source),
      stream_(source.size(), settings.seed, shuffle && source.shuffles(), source.epochs().samples),
      device_(device),
      widen_(settings.precision == Precision::kFloat64),
      checked_(source.spares_generator()) {
  for (int i = 0; source.prefetches() && i < settings.loader_workers; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
  }
}

Inputs Loader::Load(const MicroBatch& batch) const {
  const bool streamed = source_.streams() != nullptr;
  // Streams see to their own padding.
  const bool padding = !streamed && batch.positions.size() == 0;
  const Range positions = padding ? Range{0, 1} : batch.positions;
  Inputs inputs =
      source_.Load(batch, streamed ? std::vector<Sample>() : stream_.Samples(positions));
  if (padding) inputs.samples = 0;
  for (at::Tensor& tensor : inputs.tensors) {
    if (widen_ && tensor.is_floating_point()) tensor = tensor.to(at::kDouble);
    // An expanded tensor cannot be pinned. Every device gets the same layout.
    if (!tensor.is_non_overlapping_and_dense()) tensor = tensor.contiguous();
    if (device_.id().is_cuda()) tensor = tensor.pin_memory();
  }
  return inputs;
}

// A draw from the global generator on a loader's thread would race with the replicas' own.
Inputs Loader::LoadChecked(const MicroBatch& batch) const {
  const at::Generator& generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor before = generator.get_state();
  Inputs inputs = Load(batch);
  if (!before.equal(generator.get_state())) {
    throw PermanentError(
        "Dataset::Load draws from Torch's global generator, so its batches would depend on timing. "
        "Make a generator from each Sample's seed");
  }
  return inputs;
}

void Loader::Expect(const std::vector<MicroBatch>& batches) {
  if (threads_.empty()) return;
  if (!checked_) {
    held_back_ = batches;
    return;
  }
  std::map<Key, std::future<Inputs>> earlier = std::exchange(expected_, {});
  const std::scoped_lock lock(mutex_);
  for (const MicroBatch& batch : batches) {
    const Key key = KeyOf(batch);
    if (batch.positions.size() == 0 || expected_.insert(earlier.extract(key)).inserted) continue;
    queue_.emplace_back(key, [this, batch] { return Load(batch); });
    expected_[key] = queue_.back().second.get_future();
  }
  std::erase_if(queue_, [&](const auto& work) { return earlier.contains(work.first); });
  has_work_.notify_all();
}

Inputs Loader::Take(const MicroBatch& batch) {
  auto started = expected_.extract(KeyOf(batch));
  if (!started.empty()) return started.mapped().get();
  if (std::exchange(checked_, true)) return Load(batch);
  Inputs inputs = LoadChecked(batch);
  std::erase_if(held_back_, [&](const MicroBatch& each) { return KeyOf(each) == KeyOf(batch); });
  Expect(std::exchange(held_back_, {}));
  return inputs;
}

std::vector<int64_t> Loader::Indices(const MicroBatch& batch) const {
  if (source_.streams() != nullptr || batch.positions.size() == 0) return {};
  return source_.Indices(batch, stream_.Samples(batch.positions));
}

Inputs CopyTo(const Device& device, Inputs inputs) {
  inputs.tensors = device.Upload(std::move(inputs.tensors));
  return inputs;
}

void Loader::Work(const std::stop_token& stop) {
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [this] { return !queue_.empty(); }) && !stop.stop_requested()) {
    std::packaged_task<Inputs()> work = std::move(queue_.front().second);
    queue_.pop_front();
    lock.unlock();
    work();
    work = {};  // Freeing a batch that was forgotten may wait for the GIL.
    lock.lock();
  }
}

}  // namespace ballast
