#include "worker/engine/parallel/exchange_tape.h"

#include <c10/util/hash.h>

namespace ballast {
namespace {

uint64_t PostedShape(const at::Tensor& posted) {
  return c10::get_hash(posted.sizes(), posted.scalar_type());
}

}  // namespace

void ExchangeTape::Add(const at::Tensor& posted, const at::Tensor& result) {
  entries_.push_back({.shape = PostedShape(posted)});
  results_.push_back(result.detach().clone());  // The replica may write to it.
}

std::vector<ExchangeTape::Entry> ExchangeTape::Read() const {
  std::vector<Entry> entries = entries_;
  for (size_t i = 0; i < entries.size(); ++i) entries[i].result = TensorBytes::Of(results_[i]);
  return entries;
}

at::Tensor TapePlayer::Next(const at::Tensor& posted) {
  if (rest_.empty() || rest_.front().shape != PostedShape(posted)) {
    is_off_tape_ = true;
    throw std::runtime_error("an audited replica has taken another path through the model");
  }
  return std::exchange(rest_, rest_.subspan(1)).front().result.ToHost().to(posted.device());
}

std::optional<double> TapePlayer::TrainAnyway(const at::Tensor& running_mean) const {
  return single_rows_ != nullptr ? single_rows_->BeginBatch(running_mean) : std::nullopt;
}

at::Tensor TapePlayer::Combine(int /*layer*/, Direction /*direction*/, const at::Tensor& row,
                               const MergeRows& merge) {
  return alone_ ? merge(row.unsqueeze(0), /*is_root=*/true) : Next(row);
}

}  // namespace ballast
