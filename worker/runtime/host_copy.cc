#include "worker/runtime/host_copy.h"

#include <sys/mman.h>

#include "checkpoint/manifest.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

static_assert(kChunkBytes == kMaxRangeBytes);

constexpr int64_t kFileAlignment = 64;
constexpr int64_t kPageBytes = 4096;

int64_t RoundUp(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

void HostCopy::Reserve(int64_t bytes) {
  if (bytes <= capacity_) return;
  buffer_.reset();
  capacity_ = 0;
  const int64_t size = RoundUp(bytes, kPageBytes);
  buffer_.reset(static_cast<char*>(std::aligned_alloc(kPageBytes, size)));
  if (buffer_ == nullptr) throw std::runtime_error("a checkpoint's copy does not fit in memory");
  capacity_ = size;
  // Training waits for the first copy, most of which would otherwise be page faults.
  madvise(buffer_.get(), size, MADV_HUGEPAGE);
}

std::vector<HostCopy::Part> HostCopy::Take(StateSnapshot snapshot, int rank, int workers) {
  std::map<std::string, int> writers;
  for (const auto& [name, holders] : snapshot.holders) {
    // One that has lost its peers saves only if it holds everything.
    if (workers > 1) writers[name] = holders[0];
  }
  if (snapshot.tensors != infos_ || snapshot.frozen != frozen_ || writers != writers_) {
    absl::StatusOr<Plan> plan = Plan::Make(snapshot.tensors, snapshot.frozen, writers);
    if (!plan.ok()) throw PermanentError(std::string(plan.status().message()));
    plan_ = *std::move(plan);
    infos_ = std::move(snapshot.tensors);
    frozen_ = std::move(snapshot.frozen);
    writers_ = std::move(writers);
  }
  const std::vector<int> files = plan_.FilesOf(rank, workers);
  int64_t total = 0;
  for (const int file : files) total += RoundUp(plan_.DataSize(file), kFileAlignment);
  Reserve(total);
  copies_.clear();
  std::vector<Part> parts;
  char* start = buffer_.get();
  for (const int file : files) {
    parts.push_back({file, {start, static_cast<size_t>(plan_.DataSize(file))}});
    char* next = start;
    for (const Plan::Piece piece : plan_.pieces(file)) {
      const v1::Chunk& chunk = plan_.chunk(piece);
      if (chunk.size() > 0) copies_.push_back({{piece.tensor, chunk.start(), chunk.size()}, next});
      next += chunk.size();
    }
    start += RoundUp(plan_.DataSize(file), kFileAlignment);
  }
  // The tensors are let go of before the state may change.
  snapshot.fingerprints = nullptr;
  std::exchange(snapshot.copy, nullptr)(copies_);
  return parts;
}

std::optional<std::string> HostCopy::FindDiverged(const TrainingState& state) const {
  for (const auto& [range, bytes] : copies_) {
    const TensorInfo& info = infos_[range.tensor];
    if (state.HasDiverged(info, {bytes, static_cast<size_t>(range.size)})) return info.name;
  }
  return std::nullopt;
}

}  // namespace ballast
