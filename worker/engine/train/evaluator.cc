#include "worker/engine/train/evaluator.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "worker/engine/data/loader.h"
#include "worker/engine/data/seeds.h"
#include "worker/engine/train/bytes.h"
#include "worker/engine/train/metric_sums.h"
#include "worker/engine/train/model_checks.h"
#include "worker/engine/train/pass_scope.h"

namespace ballast {
namespace {

// Results pass through the device, so predictions are gathered a few batches at a time.
constexpr int64_t kTurnsPerGather = 16;

class Evaluation {
 public:
  Evaluation(const Source& source, const Settings& settings, const Device& device, Group& group,
             ModelState& state, const std::function<void()>& on_progress)
      : settings_(settings),
        group_(group),
        state_(state),
        on_progress_(on_progress),
        samples_(source.size()),
        loader_(source, SampleStream(samples_, settings.seed, /*shuffle=*/false),
                settings.loader_workers, device, ParameterType(settings.precision)) {
    // As large as a training pass, so it fits wherever training does.
    const int64_t size =
        SplitRange(settings.global_batch, int64_t{settings.replicas} * settings.accumulation, 0)
            .size();
    const int64_t stride = group.size() * size;
    turns_ = (samples_ + stride - 1) / stride;
    const StepInfo now =
        StepInfoOf(settings, state.progress, state.program().training_data().size());
    for (int64_t begin = group.rank() * size; begin < samples_; begin += stride) {
      batches_.push_back({{begin, std::min(begin + size, samples_)}, now.step, now.epoch});
    }
  }

  // Adds the metrics under `prefix`. With `counted`, the weight is the first, as "count".
  void Score(const Weights& weights, const std::string& prefix, bool counted, Scores& scores) {
    const std::vector<std::string> results = RunAll(weights);
    MetricSums total;
    Metrics metrics;
    if (state_.program().predicts()) {
      state_.replicas().generators().Seed(SeedOf(samples_));
      metrics = state_.program().Score(results);
      total.weight = static_cast<double>(samples_);
    } else {
      for (const MetricSums& each : DecodeEach<MetricSums>(results)) total += each;
      metrics = total.Means();
    }
    if (counted) scores.Add(prefix + "count", total.weight);
    for (const auto& [name, value] : metrics) scores.Add(prefix + name, value);
  }

 private:
  uint64_t SeedOf(int64_t position) const {
    return SeedFor(settings_.seed, Purpose::kEvaluation, state_.progress.step, position);
  }

  void Lend(const Weights& weights) {
    const std::vector<at::Tensor>& lent = state_.replicas().evaluator().parameters;
    for (size_t i = 0; i < lent.size(); ++i) lent[i].set_data(weights.parameters[i]);
  }

  // One result for each batch of the set, in order.
  std::vector<std::string> RunAll(const Weights& weights) {
    const at::NoGradGuard no_grad;
    Lend(weights);
    const auto give_back = c10::make_scope_exit([this] { Lend(state_.weights()); });
    Replicas& replicas = state_.replicas();
    const ParameterWatch watch(replicas.parameters(), weights.parameters,
                               {&replicas.evaluator(), 1},
                               /*thorough=*/false);
    std::vector<std::string> results;
    std::vector<std::string> mine;
    for (int64_t turn = 0; turn < turns_; ++turn) {
      if (turn < std::ssize(batches_)) mine.push_back(RunOne(turn, weights));
      if (turn + 1 < turns_ && (turn + 1) % kTurnsPerGather != 0) continue;
      if (turn + 1 == turns_) watch.Check();
      auto all = DecodeEach<std::vector<std::string>>(group_.GatherBytes(Encode(mine)));
      for (size_t i = 0; i < all[0].size(); ++i) {
        for (std::vector<std::string>& worker : all) {
          if (i < worker.size()) results.push_back(std::move(worker[i]));
        }
      }
      mine.clear();
    }
    return results;
  }

  std::string RunOne(int64_t turn, const Weights& weights) {
    group_.cancellation().ThrowIfCancelled();
    on_progress_();
    const auto batch = batches_.begin() + turn;
    const int64_t ahead = std::min<int64_t>(batches_.end() - batch, 2 + settings_.loader_workers);
    loader_.Expect({batch, batch + ahead});
    const Replica& replica = state_.replicas().evaluator();
    replica.model->SetEvaluating();  // The last batch may have changed the mode.
    replica.LoadBuffers(weights.buffers);
    state_.replicas().generators().Seed(SeedOf(batch->positions.begin));
    const Inputs inputs = loader_.Take(*batch);
    MetricCollector collector(1);
    {
      const AutocastScope autocast(group_.device(), settings_.precision);
      if (state_.program().predicts()) return replica.model->Predict(inputs);
      collector.Add(0, replica.model->ComputeLoss(inputs), inputs.samples);
    }
    return Encode(collector.Read(group_)[0]);
  }

  const Settings& settings_;
  Group& group_;
  ModelState& state_;
  const std::function<void()>& on_progress_;
  const int64_t samples_;
  Loader loader_;
  // This worker's, and how many the first worker has.
  std::vector<MicroBatch> batches_;
  int64_t turns_ = 0;
};

}  // namespace

Scores Evaluate(const Settings& settings, const Device& device, Group& group, ModelState& state,
                const std::function<void()>& on_progress) {
  Scores scores;
  for (const auto& [name, source] : state.program().evaluation_data()) {
    const std::string set = name.empty() ? "" : name + "_";
    Evaluation evaluation(*source, settings, device, group, state, on_progress);
    evaluation.Score(state.weights(), "eval_" + set, /*counted=*/true, scores);
    if (const auto& average = state.average())
      evaluation.Score(*average, "eval_ema_" + set, /*counted=*/false, scores);
  }
  return scores;
}

}  // namespace ballast
