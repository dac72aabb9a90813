// The Trainer's part in audits, traces and the reports of steps that are not finite.

#include <ATen/ATen.h>

#include "worker/engine/device/bytes.h"
#include "worker/engine/parallel/norms.h"
#include "worker/engine/train/attempt.h"
#include "worker/engine/train/gradients.h"

namespace ballast {

void Trainer::BeginLogs(Attempt& attempt) {
  const Call& call = attempt.call;
  for (int slot = 0; call.trace != nullptr && slot < layout_.hosted().size(); ++slot) {
    attempt.logs.try_emplace(slot, device_);
  }
  if (call.auditor == nullptr || !call.auditor->IsDue(state_.progress.step)) return;
  Audit& audit = attempt.audit.emplace(Audit::Parts{*call.auditor, attempt.passes, layout_, group_,
                                                    loader_, scheduler_, attempt.replicas,
                                                    attempt.single_rows, call.kernels});
  attempt.logs.try_emplace(audit.slot(), device_);
  if (!attempt.plan.exchanges) audit.RecomputeNeighbour();
}

// False if the call must be made again.
bool Trainer::EndAudit(Audit& audit, Attempt& attempt, Reducer::Sum& sum, BackwardResult& result) {
  const bool agrees =
      audit.Compare(attempt.logs.at(audit.slot()).Read(group_), attempt.plan.exchanges);
  if (!agrees) sum = {};  // The further runs need the room.
  const Finding finding = audit.Conclude();
  attempt.call.auditor->Act(finding);
  result.audited = finding.verdict.kind == Verdict::Kind::kPassed;
  if (!agrees) loader_.Forget();
  return agrees;
}

std::optional<NotFinite> Trainer::ExplainNotFinite(const std::vector<Summary>& summaries) {
  std::vector<int> replicas;
  int replica = 0;
  for (const Summary& summary : summaries) {
    for (const MetricSums& each : summary.sums) {
      const auto loss = each.sums.find("loss");
      if (loss != each.sums.end() && !std::isfinite(loss->second + each.weight)) {
        replicas.push_back(replica);
      }
      ++replica;
    }
  }
  // An overflow now and then is how the loss scale is found.
  if (replicas.empty() && settings_.precision == Precision::kFloat16) return std::nullopt;
  return FindNotFinite(std::move(replicas), layout_, settings_.accumulation, loader_);
}

void Trainer::WriteTrace(const Attempt& attempt, const Summary& own, const Reducer::Sum& sum,
                         double factor) {
  Trace& trace = *attempt.call.trace;
  const int64_t step = state_.progress.step + 1;
  for (const auto& [slot, log] : attempt.logs) {
    const auto replica = static_cast<int>(layout_.hosted().begin + slot);
    Metrics means = own.sums[slot].Means();
    trace.AddReplica(step, attempt.call.index, replica, loader_.Indices(replica), log.Read(group_),
                     means["loss"]);
  }
  std::map<int, at::Tensor> gradients;
  for (const int parameter : sum.used) {
    if (sum.gradients[parameter].defined()) {
      gradients[parameter] = ValuesOf(sum.gradients[parameter]);
    }
  }
  for (const auto& [parameter, norm] : NormsOnHost(gradients)) {
    trace.AddNorm(step, attempt.call.index, state_.model().parameters[parameter].name,
                  norm * factor);
  }
}

}  // namespace ballast
