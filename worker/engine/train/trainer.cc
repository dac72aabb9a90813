#include "worker/engine/train/trainer.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "worker/engine/device/bytes.h"
#include "worker/engine/parallel/exchange.h"
#include "worker/engine/parallel/norms.h"
#include "worker/engine/train/attempt.h"
#include "worker/engine/train/buffer_broadcast.h"
#include "worker/engine/train/gradients.h"
#include "worker/engine/train/loss_graph.h"
#include "worker/engine/train/parameter_watch.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/engine/train/progress.h"
#include "worker/engine/train/stray_layers.h"

namespace ballast {
namespace {

uint64_t ShapesOf(const NamedTensors& tensors) {
  uint64_t hash = 0;
  for (const NamedTensor& each : tensors) {
    hash = c10::hash_combine(hash, c10::get_hash(each.tensor.sizes(), each.tensor.scalar_type()));
  }
  return hash;
}

// The trainable parameters, and `unfrozen`.
std::vector<int> Planned(const NamedTensors& parameters, const std::vector<int>& unfrozen) {
  std::vector<int> planned;
  for (int i = 0; i < std::ssize(parameters); ++i) {
    const at::Tensor& tensor = parameters[i].tensor;
    if (tensor.numel() > 0 && (tensor.requires_grad() || std::ranges::binary_search(unfrozen, i))) {
      planned.push_back(i);
    }
  }
  return planned;
}

}  // namespace

Layout LayoutOf(const Settings& settings, const Group& group) {
  const int group_size =
      settings.batch_norm_group > 0 ? settings.batch_norm_group : settings.replicas;
  Layout layout{settings.replicas, std::min(group_size, settings.replicas), group.size(),
                group.rank()};
  if (settings.numerics == 1) layout.fan_in = layout.group_size;
  return layout;
}

uint64_t SignatureOf(const Model& model) {
  uint64_t hash = c10::hash_combine(ShapesOf(model.parameters), ShapesOf(model.buffers));
  for (const int index : Planned(model.parameters, {})) hash = c10::hash_combine(hash, index);
  return hash;
}

Trainer::Trainer(const Settings& settings, const Device& device, Group& group, ModelState& state,
                 Generators& generators, const Source& data, Workarounds workarounds)
    : settings_(settings),
      device_(device),
      workarounds_(workarounds),
      group_(group),
      state_(state),
      generators_(generators),
      layout_(LayoutOf(settings, group)),
      scheduler_(workarounds.fresh_threads),
      loader_(data, settings, device, layout_.hosted()) {}

BackwardResult Trainer::Backward(const LossFunction& loss, const Call& call) {
  loader_.Seek(state_.progress, [&](int64_t step) {
    const bool is_due = call.auditor != nullptr && call.auditor->IsDue(step);
    return is_due ? std::optional(RecomputedReplica(layout_, step)) : std::nullopt;
  });
  Plan& plan = plans_[call.index];
  while (true) {
    try {
      Prepare(plan, call.holders);
      if (std::optional<BackwardResult> result = Try(loss, call, plan)) return *std::move(result);
    } catch (const ReplicaExchange::NeedsOneWave&) {
      one_wave_ = true;
    }
  }
}

void Trainer::Prepare(Plan& plan, const Holders& holders) {
  const NamedTensors& parameters = state_.model().parameters;
  const uint64_t shapes = ShapesOf(parameters);
  if (shapes != plan.shapes) plan = {.shapes = shapes};
  std::vector<int> planned = Planned(parameters, plan.unfrozen);
  const bool sharded = std::ranges::any_of(
      holders, [this](const std::vector<int>& each) { return std::ssize(each) < group_.size(); });
  Reducer::Options options{.fast = settings_.fast_reduction,
                           .norm_by_bucket = settings_.numerics == 1 && holders.empty(),
                           .offloading = workarounds_.offloading && sharded,
                           .holders = sharded ? holders : Holders()};
  if (plan.reducer != nullptr && plan.reducer->planned() == planned &&
      plan.reducer->options() == options) {
    return;
  }
  for (const int index : planned) {
    const auto& [name, tensor] = parameters[index];
    if (tensor.device() == device_.id()) continue;
    throw PermanentError(c10::str(name, " is on ", tensor.device(), ", and this worker trains on ",
                                  device_.id(), ". Move its module with .to(run.device)"));
  }
  plan.reducer = std::make_unique<Reducer>(parameters, std::move(planned), layout_, group_,
                                           std::move(options));
}

// One vector, or none.
std::vector<at::Tensor> Trainer::MeasuredNorms(Reducer& reducer) {
  const std::vector<at::Tensor> vectors = reducer.AwaitMeasured();
  if (vectors.empty()) return {};
  return {Norms(vectors, reducer.options().norm_by_bucket)};
}

// The workers' norms are exchanged now, unless the closing round brought them.
double Trainer::NormOf(Reducer& reducer, const std::vector<Summary>& summaries) const {
  std::vector<std::vector<double>> norms;
  if (summaries[0].has_norms) {
    for (const Summary& each : summaries) norms.push_back(each.norms);
    return reducer.TotalNorm(norms);
  }
  std::vector<double> mine;
  for (const at::Tensor& each : MeasuredNorms(reducer)) {
    const at::Tensor host = group_.ToHost(each);
    mine.assign(host.const_data_ptr<double>(), host.const_data_ptr<double>() + host.numel());
  }
  return reducer.TotalNorm(DecodeEach<std::vector<double>>(group_.GatherBytes(Encode(mine))));
}

std::optional<BackwardResult> Trainer::Try(const LossFunction& loss, const Call& call, Plan& plan) {
  const Model& model = state_.model();
  const auto hosted = static_cast<int>(layout_.hosted().size());
  const std::span<const Model> copies = state_.modules().Copies(hosted);
  const std::span<const Model> models = copies.empty() ? std::span(&model, 1) : copies;
  std::optional<SingleRows> single_rows;
  if (workarounds_.single_rows && layout_.group_size > 1) single_rows.emplace(models);
  const std::vector<int> trainable = Planned(model.parameters, {});
  const ParameterWatch watch(device_, model, models);
  Replicas replicas(model, state_.modules(), hosted, copies);
  const Passes passes{settings_,    device_, generators_, state_.progress,
                      workarounds_, loss,    call.index};
  Attempt attempt{passes,
                  call,
                  plan,
                  replicas,
                  single_rows ? &*single_rows : nullptr,
                  watch,
                  MetricCollector(hosted),
                  std::vector<std::vector<std::string>>(loss.take_output ? hosted : 0)};

  BackwardResult result;
  BeginLogs(attempt);
  const std::vector<Summary> summaries = RunReplicas(attempt, result.gathered);
  std::vector<ParameterWatch::Reading> readings;
  MetricSums total;
  std::vector<Reducer::Report> reports;
  std::set<int> used;
  for (const Summary& summary : summaries) {
    readings.push_back(summary.parameters);
    for (const MetricSums& replica : summary.sums) total += replica;
    result.votes |= summary.votes;
    result.pace.push_back(summary.pace);
    for (const std::vector<std::string>& replica : summary.outputs) {
      result.outputs.insert(result.outputs.end(), replica.begin(), replica.end());
    }
    reports.push_back(summary.report);
    used.insert(summary.report.unplanned.begin(), summary.report.unplanned.end());
  }
  // First, because a group's first call sends its buckets here, and must peak no higher for it.
  const bool complete = plan.reducer->Agree(reports);
  const double sum_norm = NormOf(*plan.reducer, summaries);
  if (!attempt.broadcast || !summaries[0].resized.empty()) {
    attempt.broadcast.emplace(group_, replicas.first_buffers(), replicas.start_buffers(),
                              summaries[0].resized);
  }
  Reducer::Sum sum = plan.reducer->Finish();
  const std::vector<at::Tensor>& buffers = attempt.broadcast->Await();
  // Only now, so that no collective is left half issued.
  watch.Judge(readings);
  result.fingerprint = readings[0].fingerprint;
  plan.exchanges = std::ranges::any_of(summaries, &Summary::has_exchanged);

  // In numerics 1 the norm's bits follow the buckets, so they must hold just what this call trains,
  // whatever earlier ones did.
  used.insert(sum.used.begin(), sum.used.end());
  result.has_gradient = !used.empty();
  plan.unfrozen.clear();
  std::ranges::set_difference(used, trainable, std::back_inserter(plan.unfrozen));
  used.insert(trainable.begin(), trainable.end());
  if (!complete || !std::ranges::equal(used, plan.reducer->planned())) return std::nullopt;

  group_.Confirm();
  if (attempt.audit && !EndAudit(*attempt.audit, attempt, sum, result)) return std::nullopt;
  double factor = 1 / (total.weight * LossScale(settings_, state_.progress));
  if (call.trace != nullptr) WriteTrace(attempt, summaries[layout_.rank], sum, factor);
  call.before_change();
  result.finite = std::isfinite(sum_norm) && summaries[0].statistics_are_finite &&
                  std::isfinite(total.sums.at("loss")) && std::isfinite(total.weight);
  if (!result.finite) result.not_finite = ExplainNotFinite(summaries);
  result.metrics = total.Means();
  // With no weight at all there is no mean to descend.
  result.skipped =
      !result.finite || (total.weight > 0 && !call.accept(result.loss(), sum_norm * factor));
  result.applied = !result.skipped && total.weight > 0;
  result.data_seconds = loader_.TakeSeconds();
  state_.changing = true;
  replicas.Commit(result.applied ? buffers : replicas.start_buffers(), summaries[0].toggled);
  if (result.applied) {
    const double norm = result.metrics["grad_norm"] = sum_norm * factor;
    if (settings_.clip_grad_norm) factor *= ClipFactor(norm, *settings_.clip_grad_norm);
    AddToGradients(sum, factor, model.parameters);
    state_.MarkRemoteGradients(sum.used);
  } else if (result.skipped) {
    DropGradients(model.parameters);
  }
  state_.changing = false;
  return result;
}

std::vector<Trainer::Summary> Trainer::RunReplicas(Attempt& attempt, bool& gathered) {
  const auto start = Cancellation::Clock::now() - group_.cancellation().waits().total;
  group_.cancellation().ThrowIfCancelled();
  Reducer& reducer = *attempt.plan.reducer;
  Replicas& replicas = attempt.replicas;
  reducer.Begin(replicas, [&attempt](int parameter, const at::Tensor& gradient) {
    if (ReplicaLog* log = attempt.current_log()) {
      log->AddGradient(parameter, attempt.replicas.model().parameters[parameter].name, gradient);
    }
  });
  const DeterminismScope determinism(settings_, workarounds_.relaxed_determinism);
  ReplicaExchange exchange(replicas, layout_, group_, scheduler_, generators_, attempt.single_rows,
                           /*may_fuse=*/settings_.numerics > 1);
  if (attempt.audit) exchange.Record(attempt.audit->slot(), attempt.audit->tape());
  bool closing = false;
  Rounds rounds(group_, exchange.FirstRoute(), attempt.plan.round_sizes, [&] {
    reducer.BeforeRound();
    if (!rounds.is_usually_last()) return;
    // So that the closing round's wait is the call's only one. All must send, even in vain.
    const std::vector<at::Tensor> start_buffers = replicas.start_buffers();
    BufferBroadcast broadcast(group_, closing ? replicas.first_buffers() : start_buffers,
                              start_buffers, {});
    broadcast.Await();
    if (closing) attempt.broadcast = std::move(broadcast);
  });
  const at::ThreadLocalState callers;
  try {
    exchange.Run(rounds, one_wave_, [&](int replica) {
      const PassThread thread(callers);
      RunReplica(replica, attempt, exchange);
    });
    gathered = exchange.has_gathered();
    Plan& plan = attempt.plan;
    std::vector<at::Tensor> watched;
    Summary mine{
        .parameters = attempt.watch.End(attempt.call.compare ? attempt.call.kernels : 0, watched),
        .has_exchanged = exchange.has_exchanged()};
    plan.checked = !plan.checked || attempt.other_leaves <= plan.other_leaves;
    plan.other_leaves = std::max(plan.other_leaves, attempt.other_leaves);
    const std::chrono::duration<double> busy =
        Cancellation::Clock::now() - group_.cancellation().waits().total - start;
    mine.pace = busy.count() / static_cast<double>(layout_.hosted().size());
    closing = true;
    std::vector<Summary> summaries;
    for (Rounds::Received& each :
         rounds.AllGather(Rounds::kClosing, [&] { return Summarize(attempt, mine, watched); })) {
      summaries.push_back(ByteReader(each.bytes).Get<Summary>());
      summaries.back().TakeValues(each.values);
    }
    return summaries;
  } catch (const Rounds::Mismatch& mismatch) {
    throw exchange.Explain(mismatch);
  }
}

Rounds::Message Trainer::Summarize(Attempt& attempt, Summary mine,
                                   std::vector<at::Tensor> watched) const {
  const at::NoGradGuard no_grad;
  Reducer& reducer = *attempt.plan.reducer;
  const std::vector<at::Tensor> buffers = attempt.replicas.first_buffers();
  std::vector<at::Tensor> values = attempt.metrics.on_device();
  std::ranges::move(watched, std::back_inserter(values));
  values.push_back(SumOfStatistics(state_.model(), buffers, group_.device()));
  if (reducer.has_sent_all()) std::ranges::move(MeasuredNorms(reducer), std::back_inserter(values));
  mine.votes = attempt.call.votes;
  mine.metrics = attempt.metrics.entries();
  mine.report = reducer.report();
  mine.toggled = attempt.replicas.first_toggled();
  mine.resized = BufferBroadcast::Resized(buffers, attempt.replicas.start_buffers());
  mine.outputs = std::move(attempt.outputs);
  mine.has_norms = reducer.has_sent_all();
  return {Encode(mine), std::move(values)};
}

void Trainer::RunReplica(int replica, Attempt& attempt, ReplicaExchange& exchange) {
  const at::AutoGradMode with_gradients(true);
  const int slot = attempt.replicas.current();
  const Model& model = attempt.replicas.model();
  const Passes& passes = attempt.passes;
  ReplicaLog* log = attempt.current_log();
  const ReplicaLog::Scope logging(log);
  passes.Seed(replica);

  Reducer& reducer = *attempt.plan.reducer;
  // Padding comes last, and runs only because the others wait for this replica at each exchange.
  // The gradients are handed in before it, so nothing that it computes can reach them.
  bool padding = false;
  for (int pass = 0; pass < settings_.accumulation; ++pass) {
    const LossGraph graph;
    Loss loss;
    const auto forward = [&] {
      const Inputs inputs = loader_.Take(replica, pass);
      if (inputs.samples == 0 && !std::exchange(padding, true)) {
        reducer.EndLastPass(replica);
        exchange.BeginPadding();
      }
      if (log != nullptr && !padding) log->AddSamples(inputs);
      loss = passes.Forward(model, inputs, slot);
      if (padding) return;
      attempt.metrics.Add(slot, loss, inputs.samples);
      if (log != nullptr) log->AddLoss(loss);
      if (passes.loss.take_output) attempt.outputs[slot].push_back(passes.loss.take_output());
    };
    attempt.plan.checked ? forward() : RefuseStrayLayers(model.parameters, forward);
    if (pass == settings_.accumulation - 1 && !padding) reducer.BeginLastPass(replica);
    if (!HasGradient(loss)) continue;
    if (attempt.call.inspect) {
      attempt.other_leaves =
          std::max(attempt.other_leaves, graph.CountOtherLeaves(loss.total, model.parameters));
    }
    passes.Backward(loss);
  }
  if (!padding) reducer.EndLastPass(replica);
}

}  // namespace ballast
