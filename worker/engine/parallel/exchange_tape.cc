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

const ExchangeTape::Entry* TapePlayer::Next(const at::Tensor& posted) {
  if (rest_.empty() || rest_.front().shape != PostedShape(posted)) return nullptr;
  return std::exchange(rest_, rest_.subspan(1)).data();
}

std::optional<double> TapePlayer::TrainAnyway(const at::Tensor& running_mean) const {
  return single_rows_ != nullptr ? single_rows_->BeginBatch(running_mean) : std::nullopt;
}

at::Tensor TapePlayer::Combine(int /*layer*/, Direction /*direction*/, const at::Tensor& row,
                               const MergeRows& merge) {
  const ExchangeTape::Entry* entry = alone_ ? nullptr : Next(row);
  if (entry == nullptr) return merge(row.unsqueeze(0), /*is_root=*/true);
  return entry->result.ToHost().to(row.device());
}

at::Tensor TapePlayer::Join(const at::Tensor& mine, std::vector<int64_t>& rows) {
  const ExchangeTape::Entry* entry = Next(mine);
  rows = {mine.size(0)};  // Only Split reads them.
  return entry != nullptr ? entry->result.ToHost().to(mine.device()) : mine.clone();
}

at::Tensor TapePlayer::Split(const at::Tensor& gradient, const std::vector<int64_t>& rows) {
  const ExchangeTape::Entry* entry = Next(gradient);
  if (entry == nullptr) return gradient.narrow(0, 0, rows[0]).clone();
  return entry->result.ToHost().to(gradient.device());
}

}  // namespace ballast
