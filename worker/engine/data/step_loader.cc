#include "worker/engine/data/step_loader.h"

namespace ballast {

MicroBatch MicroBatchOf(const Settings& settings, const Progress& progress, int64_t dataset_size,
                        int replica, int pass, int ahead) {
  const int64_t position = progress.position + (int64_t{ahead} * settings.global_batch);
  const Range share = SplitRange(settings.global_batch, settings.replicas, replica);
  const Range part = SplitRange(share.size(), settings.accumulation, pass);
  return {{position + share.begin + part.begin, position + share.begin + part.end},
          progress.step + ahead,
          position / dataset_size,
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
      dataset_size_(source.size()),
      loader_(source, settings, settings.shuffle, device) {}

void StepLoader::Seek(const Progress& progress) {
  if (progress.step == at_.step) return;
  at_ = {.step = progress.step, .position = progress.position};
  loaded_.clear();
  std::vector<MicroBatch> batches;
  for (const int ahead : {0, 1}) {
    for (auto replica = static_cast<int>(replicas_.begin); replica < replicas_.end; ++replica) {
      for (int pass = 0; pass < settings_.accumulation; ++pass) {
        batches.push_back(MicroBatchOf(settings_, at_, dataset_size_, replica, pass, ahead));
      }
    }
  }
  loader_.Expect(batches);
}

Inputs StepLoader::Take(int replica, int pass) {
  const auto start = std::chrono::steady_clock::now();
  const std::pair key(replica, pass);
  if (!loaded_.contains(key)) {
    loaded_.emplace(key, loader_.Take(MicroBatchOf(settings_, at_, dataset_size_, replica, pass)));
  }
  Inputs inputs = CopyTo(device_, loaded_.at(key));
  time_ += std::chrono::steady_clock::now() - start;
  return inputs;
}

}  // namespace ballast
