#include "worker/engine/train/warm_up.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "worker/engine/data/step_loader.h"
#include "worker/engine/parallel/gather.h"
#include "worker/engine/parallel/replicas.h"
#include "worker/engine/train/pass_scope.h"

namespace ballast {
namespace {

// Stands in for the other replicas, by repeating this one's rows.
class RepeatedRows final : public GatherPeers {
 public:
  RepeatedRows(int64_t own_samples, int64_t all_samples) : own_(own_samples), all_(all_samples) {}

  at::Tensor Join(const at::Tensor& mine, std::vector<int64_t>& rows) override {
    rows = {mine.size(0)};
    const std::vector<at::Tensor> copies((all_ + own_ - 1) / own_, mine);
    return at::cat(copies).narrow(0, 0, mine.size(0) * all_ / own_).clone(kDense);
  }

  at::Tensor Split(const at::Tensor& gradient, const std::vector<int64_t>& rows) override {
    return gradient.narrow(0, 0, rows[0]).clone(kDense);
  }

 private:
  static constexpr at::MemoryFormat kDense = at::MemoryFormat::Contiguous;

  int64_t own_;
  int64_t all_;
};

}  // namespace

void WarmUp(const Settings& settings, const Device& device, ModelState& state,
            Generators& generators, const Source& data, const LossFunction& loss) {
  Settings here = settings;
  here.loader_workers = 0;
  Loader loader(data, here, here.shuffle, device);
  const auto restore_generators = c10::make_scope_exit(generators.Save());
  const DeterminismScope determinism(settings, /*relaxed=*/false);
  const PassThread thread{at::ThreadLocalState()};
  const at::AutoGradMode with_gradients(true);
  Replicas replica(state.model(), state.modules(), 1);
  // A sharded job may have no room for the whole gradient.
  replica.OnGradient(
      [&](int index) { state.model().parameters[index].tensor.mutable_grad().reset(); });

  const auto run = [&](const MicroBatch& batch, int64_t all_samples) {
    RepeatedRows others(batch.positions.size(), all_samples);
    const GatherScope gather(&others);
    const Inputs inputs = CopyTo(device, loader.Take(batch));
    replica.BeginTurn(0);
    at::Tensor total;
    {
      const AutocastScope autocast(device.id(), settings.precision);
      total = loss.forward(inputs, 0).total;
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (total.defined() && total.requires_grad()) loss.backward(total);
    replica.Discard();
  };

  std::set<std::pair<int64_t, int64_t>> seen;
  for (int pass = 0; pass < settings.accumulation; ++pass) {
    std::vector<MicroBatch> batches;
    int64_t all_samples = 0;
    for (int i = 0; i < settings.replicas; ++i) {
      batches.push_back(MicroBatchOf(settings, state.progress, data.epochs(), i, pass));
      all_samples += batches.back().positions.size();
    }
    for (const MicroBatch& batch : batches) {
      const int64_t samples = batch.positions.size();
      if (samples > 0 && seen.emplace(samples, all_samples).second) run(batch, all_samples);
    }
  }
}

}  // namespace ballast
