#include "worker/run/share_copy.h"

#include <ATen/ATen.h>

#include "worker/run/convert.h"

namespace ballast {
namespace {

int64_t Aligned(int64_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

std::vector<ShareCopy::Part> ShareCopy::Take(NamedTensors tensors, int rank, int workers) {
  tensors = SortedByName(std::move(tensors));
  if (std::vector<TensorInfo> infos = InfosOf(tensors); infos != infos_) {
    absl::StatusOr<Plan> plan = Plan::Make(infos);
    if (!plan.ok()) throw PermanentError(std::string(plan.status().message()));
    plan_ = *std::move(plan);
    infos_ = std::move(infos);
  }
  const std::vector<int> files = plan_.Share(rank, workers);
  int64_t total = 0;
  for (const int file : files) total += Aligned(plan_.DataSize(file));
  if (!buffer_.defined() || total > buffer_.numel()) {
    buffer_.reset();
    buffer_ = at::empty({total}, at::kByte);
  }
  std::vector<Part> parts;
  char* start = static_cast<char*>(buffer_.data_ptr());
  for (const int file : files) {
    parts.push_back({file, {start, static_cast<size_t>(plan_.DataSize(file))}});
    std::span<char> rest = parts.back().data;
    for (const Plan::Piece piece : plan_.pieces(file)) {
      const v1::Chunk& chunk = plan_.chunk(piece);
      staging_.Read(tensors[piece.tensor].tensor, chunk.start(), rest.first(chunk.size()));
      rest = rest.subspan(chunk.size());
    }
    start += Aligned(plan_.DataSize(file));
  }
  return parts;
}

std::optional<std::string> ShareCopy::FindNonFinite(const std::vector<Part>& parts,
                                                    const std::set<std::string>& names) const {
  for (const Part& part : parts) {
    char* next = part.data.data();
    for (const Plan::Piece piece : plan_.pieces(part.file)) {
      const TensorInfo& info = infos_[piece.tensor];
      const int64_t size = plan_.chunk(piece).size();
      char* const bytes = std::exchange(next, next + size);
      if (size == 0 || !names.contains(info.name)) continue;
      at::Tensor values = at::from_blob(bytes, {size}, at::kByte).view(ScalarTypeOf(info));
      if (values.is_complex()) values = at::view_as_real(values);
      const auto [low, high] = at::aminmax(values);
      if (!std::isfinite(low.item<double>()) || !std::isfinite(high.item<double>()))
        return info.name;
    }
  }
  return std::nullopt;
}

}  // namespace ballast
