#include "worker/engine/data/step_loader.h"

namespace ballast {

MicroBatch MicroBatchOf(const Settings& settings, const Progress& progress, const Epochs& epochs,
                        int replica, int pass) {
  const int64_t samples = epochs.StepSamples(progress.position, settings.global_batch);
  const Range range = SplitRange(samples, settings.replicas, replica);
  const Range part = SplitRange(range.size(), settings.accumulation, pass);
  const int64_t first = progress.position + range.begin;
  return {{first + part.begin, first + part.end},
          progress.step,
          epochs.Completed(progress),
          replica,
          settings.replicas,
          pass,
          settings.accumulation};
}

StepLoader::StepLoader(const Source& source, const Settings& settings, const Device& device,
                       Range replicas)
    : settings_(settings),
      device_(device),
      replicas_(replicas),
      epochs_(source.epochs()),
      loader_(source, settings, settings.shuffle, device) {}

void StepLoader::Seek(const Progress& progress, const Audited& audited) {
  if (progress.step == at_.step) return;
  at_ = {.step = progress.step,
         .position = progress.position,
         .stream_epochs = progress.stream_epochs};
  loaded_.clear();
  const int64_t steps =
      std::max<int64_t>(2, DivideUp(loader_.depth(), replicas_.size() * settings_.accumulation));
  const int64_t end = std::min(at_.step + steps, TotalSteps(settings_, at_, epochs_));
  std::vector<MicroBatch> batches;
  for (Progress next = at_; next.step < end; ++next.step) {
    const std::optional<int> again = audited ? audited(next.step) : std::nullopt;
    for (int pass = 0; again && pass < settings_.accumulation; ++pass) {
      batches.emplace_back(MicroBatchOf(settings_, next, epochs_, *again, pass)).again = true;
    }
    for (auto replica = static_cast<int>(replicas_.begin); replica < replicas_.end; ++replica) {
      for (int pass = 0; pass < settings_.accumulation; ++pass) {
        batches.push_back(MicroBatchOf(settings_, next, epochs_, replica, pass));
      }
    }
    next.position += epochs_.StepSamples(next.position, settings_.global_batch);
  }
  loader_.Expect(batches);
}

const Inputs& StepLoader::Peek(int replica, int pass) {
  const std::pair key(replica, pass);
  if (!loaded_.contains(key)) {
    loaded_.emplace(key, loader_.Take(MicroBatchOf(settings_, at_, epochs_, replica, pass)));
  }
  return loaded_.at(key);
}

Inputs StepLoader::Take(int replica, int pass) {
  const auto start = std::chrono::steady_clock::now();
  Inputs inputs = CopyTo(device_, Peek(replica, pass));
  time_ += std::chrono::steady_clock::now() - start;
  return inputs;
}

Inputs StepLoader::Reload(int replica, int pass) {
  MicroBatch batch = MicroBatchOf(settings_, at_, epochs_, replica, pass);
  batch.again = true;
  return loader_.Take(batch);
}

std::vector<int64_t> StepLoader::Indices(int replica) const {
  std::vector<int64_t> indices;
  for (int pass = 0; pass < settings_.accumulation; ++pass) {
    std::ranges::copy(loader_.Indices(MicroBatchOf(settings_, at_, epochs_, replica, pass)),
                      std::back_inserter(indices));
  }
  return indices;
}

}  // namespace ballast
