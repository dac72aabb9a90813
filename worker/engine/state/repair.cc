#include "worker/engine/state/repair.h"

#include <ATen/ATen.h>

#include "common/contains.h"
#include "worker/engine/device/staging.h"

namespace ballast {
namespace {

constexpr int kMostRepairs = 3;

// Returns how many elements it has changed on this worker.
int64_t Overwrite(const at::Tensor& tensor, const Outvoted& vote, Group& group,
                  const std::function<void()>& on_progress) {
  const int64_t total = tensor.numel() * tensor.element_size();
  int64_t changed = 0;
  for (int64_t start = 0; start < total; start += Staging::kBytes) {
    const at::Tensor own = at::empty({std::min(Staging::kBytes, total - start)},
                                     at::TensorOptions(group.device()).dtype(at::kByte));
    CopyOut(tensor, start, own);
    const at::Tensor right = own.clone();
    group.Broadcast(right, vote.source)();
    group.Confirm();
    on_progress();
    if (!Contains(vote.receivers, group.rank())) continue;
    changed +=
        group.ToHost(own.ne(right).view({-1, tensor.element_size()}).any(1).sum()).item<int64_t>();
    CopyIn(tensor, start, right);
  }
  return changed;
}

}  // namespace

bool Repairer::Repair(const std::vector<Outvoted>& outvoted, bool is_main, Group& group,
                      ModelState& state, const std::function<void()>& on_progress) {
  const at::NoGradGuard no_grad;
  const NamedTensors tensors = state.Save().tensors;
  bool is_outvoted = false;
  bool is_one_element = true;
  for (const Outvoted& vote : outvoted) {
    const at::Tensor& tensor = std::ranges::find(tensors, vote.name, &NamedTensor::name)->tensor;
    const int64_t changed = Overwrite(tensor, vote, group, on_progress);
    is_outvoted = is_outvoted || Contains(vote.receivers, group.rank());
    if (changed > 1 || changed == tensor.numel()) is_one_element = false;
  }
  bool is_accident = true;
  if (is_outvoted) {
    const int64_t step = state.progress.step;
    const bool is_back = repairs_ >= kMostRepairs || (repairs_ > 0 && step <= last_step_ + 1);
    // What the program does under `is_main` is part of a lone worker's result, and must not be
    // undone quietly. Going back tells the two apart.
    is_accident = !is_back && (is_one_element || !is_main);
    ++repairs_;
    last_step_ = step;
  }
  return !Contains(group.GatherEqual(is_accident ? "1" : "0")(), "0");
}

}  // namespace ballast
