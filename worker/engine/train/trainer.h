#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "worker/engine/audit/audit.h"
#include "worker/engine/audit/trace.h"
#include "worker/engine/data/step_loader.h"
#include "worker/engine/device/generators.h"
#include "worker/engine/parallel/reducer.h"
#include "worker/engine/parallel/replica_scheduler.h"
#include "worker/engine/parallel/rounds.h"
#include "worker/engine/state/model_state.h"
#include "worker/engine/train/metric_sums.h"
#include "worker/engine/train/not_finite.h"
#include "worker/engine/train/pass.h"
#include "worker/interface/checkpoints.h"

namespace ballast {

class ReplicaExchange;

struct BackwardResult {
  // The loss, the gradient and BatchNorm's statistics.
  bool finite = true;
  // Set if not, unless a gradient has only overflowed in float16.
  std::optional<NotFinite> not_finite;
  // The gradient and the buffers have been handed over.
  bool applied = false;
  // It was not finite or was turned down, and no parameter has a gradient.
  bool skipped = false;
  // An audit of it has passed.
  bool audited = false;
  // See ParameterWatch.
  uint64_t fingerprint = 0;
  bool has_gradient = false;
  bool gathered = false;
  // True where any worker's was.
  Votes votes;
  // The loss and its further sums, over their weight. With `applied`, also "grad_norm".
  Metrics metrics;
  // See LossFunction. One for each micro-batch that is not padding, in order.
  std::vector<std::string> outputs;
  // By worker, the seconds for each replica that were not spent waiting for peers.
  std::vector<double> pace;
  // This worker's time in waiting for its batches.
  double data_seconds = 0;

  // 0 if the batch had no weight.
  double loss() const { return metrics.contains("loss") ? metrics.at("loss") : 0; }
};

// Computes whole batches' gradients with one group of workers.
class Trainer {
 public:
  struct Call {
    // Its place among the step's calls.
    int index = 0;
    // Given the mean loss and its gradient's norm, which are finite. If it returns false, nothing
    // is handed over.
    std::function<bool(double loss, double norm)> accept = [](double, double) { return true; };
    // Workers with the same number must compute the same bits. It is 0 if this one need not.
    uint64_t kernels = 0;
    // Whether such workers' fingerprints must agree.
    bool compare = true;
    // These may be null.
    AuditOwner* auditor = nullptr;
    Trace* trace = nullptr;
    // See LossGraph.
    bool inspect = false;
    // Goes to every worker with the losses, at no cost in exchanges.
    Votes votes;
    // By parameter. Empty unless the state is sharded.
    Holders holders;
    // The state does not change until this has returned.
    std::function<void()> before_change = [] {};
  };

  Trainer(const Settings& settings, const Device& device, Group& group, ModelState& state,
          Generators& generators, const Source& data, Workarounds workarounds = {});

  // Adds the gradient of the step that follows the state's progress to the parameters', and takes
  // over replica 0's buffers. If that is not finite or not accepted, it drops all gradients
  // instead.
  //
  // Every worker of the group must call it. If it throws, the state is as it was, or is marked as
  // `changing`.
  BackwardResult Backward(const LossFunction& loss, const Call& call);

  // Whether some of this worker's replicas hold memory that can be offloaded while others run:
  // their activations, or with sharding their gradients.
  bool has_waiting_replicas() const {
    return (layout_.group_size > 1 || one_wave_ || !state_.holds_all()) &&
           layout_.hosted().size() > 1;
  }

 private:
  // What has been learnt of one of a step's calls.
  struct Plan {
    std::unique_ptr<Reducer> reducer;
    Rounds::Sizes round_sizes;
    uint64_t shapes = 0;
    // Parameters that are frozen when it begins, and that its function trains.
    std::vector<int> unfrozen;
    bool checked = false;
    // The most that its loss has had. A new one may be a layer that is not tracked.
    int other_leaves = 0;
    // False once a call has had no BatchNorm or gather to wait at, on any worker.
    bool exchanges = true;
  };
  struct Summary;
  struct Attempt;

  void Prepare(Plan& plan, const Holders& holders);
  static std::vector<at::Tensor> MeasuredNorms(Reducer& reducer);
  double NormOf(Reducer& reducer, const std::vector<Summary>& summaries) const;
  std::optional<BackwardResult> Try(const LossFunction& loss, const Call& call, Plan& plan);
  void BeginLogs(Attempt& attempt);
  std::vector<Summary> RunReplicas(Attempt& attempt, bool& gathered);
  Rounds::Message Summarize(Attempt& attempt, Summary mine, std::vector<at::Tensor> watched) const;
  bool EndAudit(Audit& audit, Attempt& attempt, Reducer::Sum& sum, BackwardResult& result);
  void WriteTrace(const Attempt& attempt, const Summary& own, const Reducer::Sum& sum,
                  double factor);
  std::optional<NotFinite> ExplainNotFinite(const std::vector<Summary>& summaries);
  void RunReplica(int replica, Attempt& attempt, ReplicaExchange& exchange);

  const Settings settings_;
  const Device& device_;
  const Workarounds workarounds_;
  Group& group_;
  ModelState& state_;
  Generators& generators_;
  const Layout layout_;
  ReplicaScheduler scheduler_;
  StepLoader loader_;
  std::map<int, Plan> plans_;
  bool one_wave_ = false;
};

Layout LayoutOf(const Settings& settings, const Group& group);

// A hash of what the workers' collectives depend on: the tensors' shapes, and which are frozen.
uint64_t SignatureOf(const Model& model);

}  // namespace ballast
