#include "worker/engine/audit/audit.h"

#include "common/contains.h"
#include "worker/engine/data/seeds.h"
#include "worker/engine/device/bytes.h"
#include "worker/engine/train/pass_scope.h"

namespace ballast {
namespace {

constexpr int kMostReruns = 8;

struct InputBytes {
  static InputBytes Of(const Inputs& inputs) {
    InputBytes bytes{.samples = inputs.samples, .structure = inputs.structure};
    std::ranges::transform(inputs.tensors, std::back_inserter(bytes.tensors), TensorBytes::Of);
    return bytes;
  }

  Inputs ToHost() const {
    Inputs inputs{.samples = samples, .structure = structure};
    std::ranges::transform(tensors, std::back_inserter(inputs.tensors), &TensorBytes::ToHost);
    return inputs;
  }

  std::vector<TensorBytes> tensors;
  int64_t samples = 0;
  std::string structure;

  template <typename Io>
  void Fields(Io& io) {
    io(tensors, samples, structure);
  }
};

}  // namespace

// What another worker needs, to compute a replica.
struct Audit::Evidence {
  // By pass. Only a stream's samples travel.
  std::vector<InputBytes> inputs;
  std::vector<ExchangeTape::Entry> tape;

  template <typename Io>
  void Fields(Io& io) {
    io(inputs, tape);
  }
};

int LoggedReplica(const Layout& layout, int host, int64_t step) {
  const Range hosted = layout.HostedBy(host);
  return static_cast<int>(hosted.begin + (Scramble(step) % hosted.size()));
}

int RecomputedReplica(const Layout& layout, int64_t step) {
  return LoggedReplica(layout, (layout.rank + layout.workers - 1) % layout.workers, step);
}

int Audit::slot() const {
  const Layout& layout = parts_.layout;
  return static_cast<int>(LoggedReplica(layout, layout.rank, step()) - layout.hosted().begin);
}

std::string Audit::OwnEvidence() const {
  Evidence evidence{.tape = tape_.Read()};
  const int replica = LoggedReplica(parts_.layout, parts_.layout.rank, step());
  for (int pass = 0; !parts_.loader.can_reload() && pass < parts_.passes.settings.accumulation;
       ++pass) {
    evidence.inputs.push_back(InputBytes::Of(parts_.loader.Peek(replica, pass)));
  }
  return Encode(evidence);
}

void Audit::RecomputeNeighbour() {
  const auto evidence = ByteReader(parts_.group.PassBytesOn(OwnEvidence())).Get<Evidence>();
  has_recomputed_ = true;
  if (kernels() == 0) return;
  recomputed_ =
      Recompute(RecomputedReplica(parts_.layout, step()), evidence, /*as_new_worker=*/true);
}

bool Audit::Compare(ReplicaLog::Entries logged, bool has_exchanged) {
  logged_ = std::move(logged);
  if (has_exchanged || !has_recomputed_) {
    parts_.owner.needs_more_memory = true;
    RecomputeNeighbour();
    parts_.owner.needs_more_memory = false;
  }
  const Results mine{ResultOf(logged_), ResultOf(recomputed_), kernels()};
  results_ = DecodeEach<Results>(parts_.group.GatherEqual(Encode(mine))());
  return !IsComparable() || !Contains(Mismatches(), true);
}

bool Audit::IsComparable() const {
  return results_[0].kernels != 0 && std::ranges::count(results_, results_[0].kernels,
                                                        &Results::kernels) == std::ssize(results_);
}

std::vector<bool> Audit::Mismatches() const {
  std::vector<bool> mismatched(results_.size());
  for (size_t host = 0; host < results_.size(); ++host) {
    mismatched[host] = results_[host].logged != results_[(host + 1) % results_.size()].recomputed;
  }
  return mismatched;
}

Finding Audit::Conclude() {
  if (!IsComparable()) return {{Verdict::Kind::kNotComparable}};
  Dispute dispute{.mismatched = Mismatches()};
  if (!Contains(dispute.mismatched, true)) return {};

  Group& group = parts_.group;
  const auto share = [&]<typename Value>(const Value& value, int root) {
    return ByteReader(group.BroadcastBytes(Encode(value), root)).Get<Value>();
  };
  const int host = dispute.host =
      static_cast<int>(std::ranges::find(dispute.mismatched, true) - dispute.mismatched.begin());
  const int neighbour = (host + 1) % group.size();
  dispute.original = results_[host].logged;
  dispute.recomputed = results_[neighbour].recomputed;
  const ReplicaLog::Entries original = share(logged_, host);
  Finding finding{.replica = LoggedReplica(parts_.layout, host, step()),
                  .first = FirstDifference(original, share(recomputed_, neighbour))};
  finding.attributes = share(attributes_, neighbour);
  dispute.samples_differ = finding.first.kind == ReplicaLog::Kind::kSamples;

  const auto evidence =
      ByteReader(group.BroadcastBytes(group.rank() == host ? OwnEvidence() : "", host))
          .Get<Evidence>();
  const auto rerun = [&](bool as_new_worker) {
    parts_.owner.OnProgress();
    return ResultOf(Recompute(finding.replica, evidence, as_new_worker));
  };
  Reruns mine = parts_.owner.Introduce();
  mine.results.push_back(rerun(/*as_new_worker=*/false));
  mine.as_new_worker = attributes_.empty() ? mine.results[0] : rerun(/*as_new_worker=*/true);
  do {
    mine.results.push_back(rerun(/*as_new_worker=*/false));
    dispute.reruns = DecodeEach<Reruns>(group.GatherBytes(Encode(mine)));
  } while (mine.results.size() < kMostReruns && !IsSettledAlready(dispute));
  finding.verdict = Judge(dispute);
  return finding;
}

ReplicaLog::Entries Audit::Recompute(int replica, const Evidence& evidence, bool as_new_worker) {
  const Passes& passes = parts_.passes;
  Replicas& replicas = parts_.replicas;
  const DeterminismScope determinism(passes.settings, passes.workarounds.relaxed_determinism);
  const at::ThreadLocalState callers;
  while (true) {
    ReplicaLog log(passes.device);
    bool is_whole = false;
    const auto run = [&](int /*seat*/) {
      const PassThread thread(callers);
      TapePlayer others(evidence.tape, parts_.single_rows, /*alone=*/parts_.layout.group_size == 1,
                        /*may_fuse=*/passes.settings.numerics > 1);
      const SyncBatchNormScope batch_norm(&others);
      const GatherScope gather(&others);
      replicas.BeginTurn(replicas.spare());
      if (as_new_worker) attributes_ = replicas.ForgetAttributes();
      try {
        is_whole = RunPasses(replica, evidence, log);
      } catch (const std::exception& error) {
        const bool misses_attribute = as_new_worker && !attributes_.empty() &&
                                      dynamic_cast<const ProgramError*>(&error) != nullptr &&
                                      !IsOutOfMemory(error, passes.device);
        if (!misses_attribute && !others.is_off_tape()) throw;
        // The log ends here, and so differs.
        is_whole = true;
      }
      replicas.Discard();
    };
    parts_.scheduler.Run(1, run, [] {});
    if (is_whole) return log.Read(parts_.group);
    parts_.owner.must_hold_gradients = true;
  }
}

// False if a gradient was freed before it was whole.
bool Audit::RunPasses(int replica, const Evidence& evidence, ReplicaLog& log) {
  const Passes& passes = parts_.passes;
  const Model& model = parts_.replicas.model();
  bool is_whole = true;
  bool may_free = false;
  const auto take_gradient = [&](int parameter) {
    const auto& [name, tensor] = model.parameters[parameter];
    const at::Tensor gradient = std::exchange(tensor.mutable_grad(), {});
    if (gradient.defined() && !log.AddGradient(parameter, name, gradient)) is_whole = false;
  };
  // A sharded job may have no room for the whole gradient.
  parts_.replicas.OnGradient([&](int parameter) {
    if (may_free) take_gradient(parameter);
  });

  const at::AutoGradMode with_gradients(true);
  passes.Seed(replica);
  for (int pass = 0; pass < passes.settings.accumulation; ++pass) {
    const Inputs inputs =
        CopyTo(passes.device, evidence.inputs.empty() ? parts_.loader.Reload(replica, pass)
                                                      : evidence.inputs[pass].ToHost());
    if (inputs.samples == 0) break;
    log.AddSamples(inputs);
    const Loss loss = passes.Forward(model, inputs, /*slot=*/0);
    log.AddLoss(loss);
    may_free = pass == passes.settings.accumulation - 1 && !parts_.owner.must_hold_gradients;
    if (HasGradient(loss)) passes.Backward(loss);
  }
  for (int parameter = 0; parameter < std::ssize(model.parameters); ++parameter)
    take_gradient(parameter);
  return is_whole;
}

}  // namespace ballast
