#include "worker/engine/train/predict.h"

#include <ATen/ATen.h>

#include "worker/engine/data/loader.h"
#include "worker/engine/data/seeds.h"
#include "worker/engine/device/bytes.h"
#include "worker/engine/parallel/gather.h"
#include "worker/engine/parallel/replica_scheduler.h"
#include "worker/engine/parallel/replicas.h"
#include "worker/engine/train/parameter_watch.h"
#include "worker/engine/train/pass_scope.h"

namespace ballast {
namespace {

// Results pass through the device, so they are gathered a few batches at a time.
constexpr int64_t kBatchesPerGather = 16;

void GatherInRounds(const std::vector<std::string>& mine, Group& group,
                    std::vector<std::string>& results) {
  auto all = DecodeEach<std::vector<std::string>>(group.GatherBytes(Encode(mine)));
  for (size_t i = 0; i < all[0].size(); ++i) {
    for (std::vector<std::string>& worker : all) {
      if (i < worker.size()) results.push_back(std::move(worker[i]));
    }
  }
}

}  // namespace

uint64_t Prediction::SeedAt(int64_t position) const {
  return SeedForCall(SeedFor(settings.seed, Purpose::kEvaluation, state.progress.step, position),
                     call);
}

std::vector<std::string> Prediction::Run(const Source& source,
                                         const PredictFunction& predict) const {
  // As large as a training pass, so it fits wherever training does.
  const Range pass =
      SplitRange(settings.global_batch, int64_t{settings.replicas} * settings.accumulation, 0);
  const int64_t size = source.batch_size() > 0 ? source.batch_size() : pass.size();
  const int64_t samples = source.size();
  const int64_t stride = group.size() * size;
  const int64_t turns = (samples + stride - 1) / stride;
  std::vector<MicroBatch> batches;
  for (int64_t begin = group.rank() * size; begin < samples; begin += stride) {
    batches.push_back({{begin, std::min(begin + size, samples)}, state.progress.step, epoch});
  }

  const Model& model = state.model();
  Loader loader(source, settings, /*shuffle=*/false, device);
  const DeterminismScope determinism(settings, workarounds.relaxed_determinism);
  const ParameterWatch watch(device, model, {&model, 1});
  Replicas replica(model, state.modules(), 1);
  const auto run_one = [&](std::vector<MicroBatch>::iterator batch) {
    group.cancellation().ThrowIfCancelled();
    on_progress();
    loader.Expect({batch, batch + std::min<int64_t>(batches.end() - batch, 1 + loader.depth())});
    generators.Seed(SeedAt(batch->positions.begin));
    const Inputs inputs = CopyTo(device, loader.Take(*batch));
    const AutocastScope autocast(group.device(), settings.precision);
    replica.BeginTurn(0);
    std::string result = predict(inputs);
    replica.Discard();
    return result;
  };

  std::vector<std::string> results;
  const at::ThreadLocalState callers;
  const auto run_all = [&](int /*slot*/) {
    const PassThread thread(callers);
    const at::NoGradGuard no_grad;
    const GatherScope by_itself(nullptr);
    std::vector<std::string> mine;
    for (int64_t turn = 0; turn < turns; ++turn) {
      if (turn < std::ssize(batches)) mine.push_back(run_one(batches.begin() + turn));
      if (turn + 1 < turns && (turn + 1) % kBatchesPerGather != 0) continue;
      if (turn + 1 == turns) watch.Compare(kernels, group);
      GatherInRounds(std::exchange(mine, {}), group, results);
    }
  };
  ReplicaScheduler(workarounds.fresh_threads).Run(1, run_all, [] {});
  return results;
}

}  // namespace ballast
