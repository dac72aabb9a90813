#include "worker/engine/train/trainer.h"

#include <ATen/ATen.h>
#include <c10/core/AutogradState.h>

#include <cmath>

#include "worker/engine/data/seeds.h"
#include "worker/engine/parallel/offloading.h"
#include "worker/engine/train/buffer_broadcast.h"
#include "worker/engine/train/bytes.h"
#include "worker/engine/train/model_checks.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/engine/train/stray_layers.h"

namespace ballast {
namespace {

Layout HostReplicas(const Settings& settings, const Group& group, Replicas& replicas) {
  const int group_size =
      settings.batch_norm_group > 0 ? settings.batch_norm_group : settings.replicas;
  const Layout layout{settings.replicas, std::min(group_size, settings.replicas), group.size(),
                      group.rank()};
  replicas.Host(static_cast<int>(layout.hosted().size()));
  return layout;
}

at::Tensor Norm(const at::Tensor& bucket) {
  // On the CPU, BLAS is quicker.
  if (bucket.is_cpu() && bucket.scalar_type() == at::kFloat) {
    return at::dot(bucket, bucket).to(at::kDouble).sqrt();
  }
  return at::linalg_vector_norm(bucket.is_complex() ? at::view_as_real(bucket) : bucket)
      .to(at::kDouble);
}

// The L2 norm of the gradient, and whether BatchNorm's statistics are finite, in one read of the
// device.
std::pair<double, bool> Measure(const std::vector<at::Tensor>& buckets, const NamedTensors& names,
                                const std::vector<at::Tensor>& buffers, Group& group) {
  std::vector<at::Tensor> norms;
  norms.reserve(buckets.size() + 1);
  for (const at::Tensor& bucket : buckets) norms.push_back(Norm(bucket));
  // Other buffers, such as attention masks, may hold infinities on purpose.
  std::vector<at::Tensor> statistics;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (names[i].name.ends_with("running_var")) statistics.push_back(buffers[i].reshape(-1));
  }
  if (!statistics.empty()) norms.push_back(at::cat(statistics).to(at::kDouble).sum());
  const at::Tensor host = group.ToHost(at::stack(norms));
  const std::span values(host.const_data_ptr<double>(), norms.size());
  double squares = 0;
  for (const double norm : values.first(buckets.size())) squares += norm * norm;
  return {std::sqrt(squares), std::isfinite(values.back())};
}

}  // namespace

// What each worker tells the others when its replicas are done.
struct Trainer::Summary {
  Votes votes;
  double pace = 0;
  std::vector<MetricSums> sums;
  Reducer::Report report;

  template <typename Io>
  void Fields(Io& io) {
    io(votes, pace, sums, report.late, report.complete_at, report.unused);
  }
};

Trainer::Trainer(const Settings& settings, const Device& device, Group& group, ModelState& state,
                 Workarounds workarounds)
    : settings_(settings),
      device_(device),
      workarounds_(workarounds),
      group_(group),
      state_(state),
      layout_(HostReplicas(settings, group, state.replicas())),
      dataset_size_(state.program().training_data().size()),
      loader_(state.program().training_data(),
              SampleStream(dataset_size_, settings.seed, settings.shuffle), settings.loader_workers,
              device, ParameterType(settings.precision)),
      reducer_(state.replicas(), layout_, group, settings.fast_reduction),
      statistics_(state.replicas(), layout_, scheduler_, workarounds.single_rows) {}

StepResult Trainer::Step(Votes votes, const std::function<void()>& before_update) {
  using Seconds = std::chrono::duration<double>;
  const Cancellation::Clock::duration waited = group_.cancellation().waits().total;
  data_time_ = {};
  while (true) {
    const std::vector<Summary> summaries = RunReplicas(votes);
    StepResult result;
    MetricSums total;
    std::vector<Reducer::Report> reports;
    for (const Summary& summary : summaries) {
      result.votes.regroup |= summary.votes.regroup;
      result.votes.save |= summary.votes.save;
      result.votes.saving |= summary.votes.saving;
      result.votes.save_failed |= summary.votes.save_failed;
      result.pace.push_back(summary.pace);
      for (const MetricSums& replica : summary.sums) total += replica;
      reports.push_back(summary.report);
    }
    // First, because a group's first step sends its buckets here, and must peak no higher for it.
    const bool complete = reducer_.Agree(reports);
    BufferBroadcast buffers(group_, state_.replicas().hosted()[0].buffers);
    const Reducer::Sum sum = reducer_.Finish();
    buffers.Await();
    if (!complete) continue;
    group_.Confirm();
    before_update();
    Apply(sum, buffers.Await(), total, result);
    result.data_seconds = Seconds(data_time_).count();
    result.waiting_seconds = Seconds(group_.cancellation().waits().total - waited).count();
    result.nondeterministic = std::exchange(newly_nondeterministic_, {});
    return result;
  }
}

MicroBatch Trainer::BatchOf(int ahead, int replica, int pass) const {
  const int64_t position = state_.progress.position + (int64_t{ahead} * settings_.global_batch);
  const Range share = SplitRange(settings_.global_batch, settings_.replicas, replica);
  const Range part = SplitRange(share.size(), settings_.accumulation, pass);
  return {{position + share.begin + part.begin, position + share.begin + part.end},
          state_.progress.step + ahead,
          position / dataset_size_,
          replica,
          settings_.replicas,
          pass,
          settings_.accumulation};
}

void Trainer::Prefetch() {
  std::vector<MicroBatch> batches;
  for (const int ahead : {0, 1}) {
    for (auto replica = static_cast<int>(layout_.hosted().begin); replica < layout_.hosted().end;
         ++replica) {
      for (int pass = 0; pass < settings_.accumulation; ++pass) {
        batches.push_back(BatchOf(ahead, replica, pass));
      }
    }
  }
  loader_.Expect(batches);
}

std::vector<Trainer::Summary> Trainer::RunReplicas(Votes votes) {
  const auto start = Cancellation::Clock::now() - group_.cancellation().waits().total;
  group_.cancellation().ThrowIfCancelled();
  Prefetch();
  reducer_.Reset();
  for (const Replica& replica : state_.replicas().hosted())
    replica.LoadBuffers(state_.weights().buffers);
  const ParameterWatch watch(state_.replicas().parameters(), state_.weights().parameters,
                             state_.replicas().hosted(), /*thorough=*/first_step_);
  const DeterminismScope determinism(settings_, workarounds_.relaxed_determinism);

  Rounds rounds(group_, statistics_.round_capacity(), [this] { reducer_.BeforeRound(); });
  MetricCollector sums(layout_.hosted().size());
  statistics_.Run(rounds, [&](int replica) { RunReplica(replica, sums); });
  Summary mine{.votes = votes, .sums = sums.Read(group_)};
  watch.Check();
  first_step_ = false;
  const std::chrono::duration<double> busy =
      Cancellation::Clock::now() - group_.cancellation().waits().total - start;
  mine.pace = busy.count() / static_cast<double>(layout_.hosted().size());
  try {
    return DecodeEach<Summary>(rounds.Close([&] {
      mine.report = reducer_.report();
      return Encode(mine);
    }));
  } catch (const Rounds::Mismatch& mismatch) {
    throw statistics_.Explain(mismatch);
  }
}

void Trainer::RunReplica(int replica, MetricCollector& sums) {
  // Backward must stay on this thread, whose turn it is.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const NondeterminismWatch nondeterminism([this](const std::string& name) {
    if (nondeterministic_.insert(name).second) newly_nondeterministic_.push_back(name);
  });
  const int64_t slot = replica - layout_.hosted().begin;
  const Replica& model = state_.replicas().hosted()[slot];
  const double scale = LossScale(settings_, state_.progress);
  state_.replicas().generators().Seed(
      SeedFor(settings_.seed, Purpose::kTraining, state_.progress.step, replica));

  for (int pass = 0; pass < settings_.accumulation; ++pass) {
    int64_t samples = 0;
    const Loss loss = Forward(model, BatchOf(0, replica, pass), samples);
    sums.Add(slot, loss, samples);
    if (pass == settings_.accumulation - 1) reducer_.BeginLastPass(replica);
    if (loss.total.requires_grad())
      model.model->Backward(scale == 1 ? loss.total : loss.total * scale);
  }
  reducer_.EndLastPass(replica);
  if (!model.buffers.empty()) model.model->CollectBuffers();
}

Loss Trainer::Forward(const Replica& replica, const MicroBatch& batch, int64_t& samples) {
  std::optional<OffloadScope> offloading;
  if (workarounds_.offloading) offloading.emplace(device_, replica);
  Loss loss;
  const auto forward = [&] {
    const auto asked = Cancellation::Clock::now();
    const Inputs inputs = loader_.Take(batch);
    data_time_ += Cancellation::Clock::now() - asked;
    samples = inputs.samples;
    const AutocastScope autocast(group_.device(), settings_.precision);
    loss = replica.model->ComputeLoss(inputs);
  };
  first_step_ ? RefuseStrayLayers(state_.replicas().parameters(), replica, forward) : forward();
  return loss;
}

void Trainer::Apply(const Reducer::Sum& sum, const std::vector<at::Tensor>& buffers,
                    const MetricSums& total, StepResult& result) {
  Progress& progress = state_.progress;
  const double scale = LossScale(settings_, progress);
  const double lr_factor = ScheduleFactor(settings_.schedule, progress.step,
                                          TotalSteps(settings_, progress, dataset_size_));
  const auto [sum_norm, statistics_finite] =
      Measure(sum.buckets, state_.replicas().buffers(), buffers, group_);
  result.skipped = !std::isfinite(sum_norm) || !statistics_finite ||
                   !std::isfinite(total.sums.at("loss")) || !std::isfinite(total.weight);
  result.metrics = total.Means();
  result.metrics["lr"] = state_.LearningRate() * lr_factor;
  if (settings_.precision == Precision::kFloat16) result.metrics["loss_scale"] = scale;

  state_.changing = true;
  // With no weight at all there is no mean to descend.
  if (!result.skipped && total.weight > 0) {
    double factor = 1 / (total.weight * scale);
    const double norm = sum_norm * factor;
    result.metrics["grad_norm"] = norm;
    if (settings_.clip_grad_norm)
      factor *= std::min(1.0, *settings_.clip_grad_norm / (norm + 1e-6));
    at::_foreach_mul_(sum.buckets, factor);
    result.metrics["lr"] = state_.Update(sum.gradients, buffers, lr_factor);
  }
  Advance(settings_, !result.skipped, progress);
  for (const auto& [name, value] : result.metrics) progress.metrics[name] = value;
  state_.Announce(settings_, group_.rank() == 0);
  state_.CallBack([&] { return state_.program().AfterStep(result.metrics); });
  state_.changing = false;
}

}  // namespace ballast
