// The part of Session that is between a step's gradient and its end, where sharding shows.

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "worker/engine/device/bytes.h"
#include "worker/engine/session/session.h"
#include "worker/engine/sharding/parameter_exchange.h"
#include "worker/engine/train/gradients.h"

namespace ballast {

std::vector<std::string> Session::GatherFromHolders(const std::string& mine) {
  std::vector<std::string> all;
  Exchange(/*subject=*/0, [&](Group& group) { all = group.GatherBytes(mine); });
  return all;
}

void Session::ShareParameters(const std::vector<at::Tensor>& parameters) {
  if (!is_sharded() || parameters.empty()) return;
  size_t names = 0;
  for (const at::Tensor& each : parameters) names = c10::get_hash(names, state_.NameOf(each));
  Exchange(static_cast<int64_t>(names), [&](Group& group) {
    ballast::ShareParameters(group, parameters,
                             keeper_->shards().HoldersAmong(group_.current_ranks(), parameters));
  });
}

double Session::ClipGradients(double max_norm, std::optional<std::vector<at::Tensor>> parameters) {
  const at::NoGradGuard no_grad;
  if (!parameters) parameters = TensorsOf(state_.model().parameters);
  std::erase_if(*parameters, [](const at::Tensor& each) { return !each.grad().defined(); });
  if (parameters->empty()) return 0;
  const auto held_gradients = [&] {
    std::map<int, at::Tensor> gradients;
    for (int i = 0; i < std::ssize(*parameters); ++i) {
      const at::Tensor& each = (*parameters)[i];
      if (state_.Holds(each)) gradients[i] = ValuesOf(each.grad());
    }
    return gradients;
  };
  std::map<int, double> norms = NormsOnHost(held_gradients());
  if (is_sharded()) {
    for (auto& theirs : DecodeEach<std::map<int, double>>(GatherFromHolders(Encode(norms)))) {
      norms.merge(theirs);
    }
  }
  double squares = 0;
  for (const auto& [index, each] : norms) squares += each * each;
  const double norm = std::sqrt(squares);
  if (const double factor = ClipFactor(norm, max_norm); factor < 1) {
    std::vector<at::Tensor> gradients;
    for (const auto& [index, each] : held_gradients()) gradients.push_back(each);
    if (!gradients.empty()) at::_foreach_mul_(gradients, factor);
  }
  return norm;
}

void Session::UpdateAverage() {
  if (stage_.applied && !std::exchange(stage_.averaged, true)) state_.UpdateAverage();
}

void Session::SwapAverage() {
  if (!state_.has_average()) return;
  if (is_sharded() && !stage_.info && !state_.holds_all()) {
    throw PermanentError(
        "the moving average is sharded, and the workers have parted. Load it from the last "
        "checkpoint, with ballast.load");
  }
  state_.SwapAverage();
  // On the way out of an error there is nobody to tell, and the state is given up.
  if (!stage_.info || failure_ || state_.changing) return;
  try {
    ShareParameters(TensorsOf(state_.ParametersOf(kMainModule)));
  } catch (const std::exception&) {
    if (state_.is_average_swapped_in()) state_.SwapAverage();
    throw;
  }
}

}  // namespace ballast
