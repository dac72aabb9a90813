#include "worker/train/evaluator.h"

#include <ATen/ATen.h>

#include "worker/data/loader.h"
#include "worker/data/seeds.h"
#include "worker/train/bytes.h"
#include "worker/train/pass_scope.h"
#include "worker/train/tally.h"

namespace ballast {
namespace {

class Evaluation {
 public:
  Evaluation(const Task& task, const Settings& settings, const Device& device, Group& group,
             ModelState& state)
      : task_(task),
        settings_(settings),
        group_(group),
        state_(state),
        generators_(device),
        loader_(*task.evaluation_data(),
                SampleStream(task.evaluation_data()->size(), settings.seed, /*shuffle=*/false),
                settings.loader_workers, device, ParameterType(settings.precision)) {
    // As large as a training pass, so it fits wherever training does.
    const int64_t size =
        ShareOf(settings.global_batch, int64_t{settings.replicas} * settings.accumulation, 0)
            .size();
    const int64_t samples = task.evaluation_data()->size();
    for (int64_t begin = group.rank() * size; begin < samples; begin += group.size() * size) {
      batches_.push_back({begin, std::min(begin + size, samples)});
    }
  }

  Tally Score(const Weights& weights, const std::function<void()>& on_progress) {
    const at::NoGradGuard no_grad;
    Replica& replica = state_.replicas().evaluator();
    for (size_t i = 0; i < weights.parameters.size(); ++i) {
      replica.parameters[i].set_data(weights.parameters[i]);
    }
    std::vector<Tally> mine;
    for (auto batch = batches_.begin(); batch != batches_.end(); ++batch) {
      group_.alarm().ThrowIfRaised();
      const int64_t ahead = std::min<int64_t>(batches_.end() - batch, 2 + settings_.loader_workers);
      loader_.Expect({batch, batch + ahead});
      replica.LoadBuffers(weights.buffers);
      generators_.Seed(
          SeedFor(settings_.seed, Purpose::kEvaluation, state_.progress.step, batch->begin));
      const Batch tensors = loader_.Take(*batch);
      Tallies tallies(1);
      {
        const AutocastScope autocast(group_.device(), settings_.precision);
        tallies.Add(0, task_.ComputeLoss(*replica.module, tensors), batch->size());
      }
      mine.push_back(tallies.Read(group_)[0]);
      on_progress();
    }

    const auto all = DecodeEach<std::vector<Tally>>(group_.GatherBytes(Encode(mine)));
    Tally total;
    for (size_t turn = 0; turn < all[0].size(); ++turn) {
      for (const std::vector<Tally>& worker : all) {
        if (turn < worker.size()) total += worker[turn];
      }
    }
    return total;
  }

 private:
  const Task& task_;
  const Settings& settings_;
  Group& group_;
  ModelState& state_;
  Generators generators_;
  Loader loader_;
  std::vector<Share> batches_;
};

}  // namespace

Metrics Evaluate(const Task& task, const Settings& settings, const Device& device, Group& group,
                 ModelState& state, const std::function<void()>& on_progress) {
  if (task.evaluation_data() == nullptr) return {};
  Evaluation evaluation(task, settings, device, group, state);
  const Tally tally = evaluation.Score(state.weights(), on_progress);
  Metrics metrics = tally.Means("eval_");
  metrics["eval_count"] = tally.weight;
  if (const auto& average = state.average()) {
    metrics.merge(evaluation.Score(*average, on_progress).Means("eval_ema_"));
  }
  return metrics;
}

}  // namespace ballast
