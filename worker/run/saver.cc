#include "worker/run/saver.h"

#include <ATen/ATen.h>

#include "checkpoint/manifest.h"
#include "checkpoint/writer.h"
#include "common/status.h"
#include "worker/run/convert.h"

namespace ballast {
namespace {

constexpr int kErrorsBeforeTrouble = 4;
constexpr absl::Duration kFirstRetry = absl::Milliseconds(200);
constexpr absl::Duration kLongestRetry = absl::Seconds(10);
constexpr absl::Duration kSweepPatience = absl::Seconds(20);

Plan PlanFor(const NamedTensors& tensors) {
  absl::StatusOr<Plan> plan = Plan::Make(InfosOf(tensors));
  if (!plan.ok()) throw PermanentError(std::string(plan.status().message()));
  return *std::move(plan);
}

int64_t Aligned(int64_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

Saver::Saver(Link& link, Staging& staging, std::string folder, absl::Duration timeout,
             const NamedTensors& tensors)
    : link_(link),
      staging_(staging),
      folder_(std::move(folder)),
      timeout_(timeout),
      tensors_(TensorsOf(SortedByName(tensors))),
      plan_(PlanFor(tensors)),
      buffer_(at::empty({0}, at::kByte)) {}

Saver::~Saver() { Abandon(); }

std::vector<Saver::Part> Saver::Snapshot(const Save& save) {
  const std::vector<int> files = plan_.Share(save.rank, save.workers);
  int64_t total = 0;
  for (const int file : files) total += Aligned(plan_.DataSize(file));
  if (total > buffer_.numel()) {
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
      staging_.Read(tensors_[piece.tensor], chunk.start(), rest.first(chunk.size()));
      rest = rest.subspan(chunk.size());
    }
    start += Aligned(plan_.DataSize(file));
  }
  return parts;
}

void Saver::Start(Save save) {
  std::vector<Part> parts = Snapshot(save);
  {
    const absl::MutexLock lock(mutex_);
    idle_ = abandoned_ = false;
    deadline_ = absl::Now() + timeout_;
    error_.reset();
  }
  writer_ = std::jthread(&Saver::Write, this, std::move(save), std::move(parts));
}

bool Saver::Wanted(const Save& save) const {
  const absl::MutexLock lock(mutex_);
  return !abandoned_ && !save.alarm->raised();
}

// Returns whether the checkpoint is whole, which it is not while a peer is still writing.
absl::StatusOr<bool> Saver::Attempt(const Save& save, std::vector<Part>& parts) {
  const std::string uri = save.id.Uri(folder_);
  const std::unique_ptr<Store> store = OpenStore(uri);
  for (; !parts.empty(); parts.pop_back()) {
    if (!Wanted(save)) return false;
    const auto [file, data] = parts.back();
    RETURN_IF_ERROR(WriteFile(*store, plan_, file, {data.data(), data.size()}));
  }
  ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest,
                   TryToComplete(*store, plan_, save.details));
  if (!manifest) return false;
  v1::CommitCheckpointRequest commit = save.commit;
  *commit.mutable_checkpoint() = Summarize(uri, *manifest);
  link_.Commit(std::move(commit), [this, id = save.id](const v1::CommitCheckpointResponse& kept) {
    SweepLater(id, kept);
  });
  return true;
}

void Saver::Write(const Save& save, std::vector<Part> parts) {
  absl::Duration peer_wait = absl::Milliseconds(1);
  for (int errors = 0; Wanted(save);) {
    const absl::StatusOr<bool> whole = Attempt(save, parts);
    if (whole.value_or(false)) break;
    const absl::MutexLock lock(mutex_);
    absl::Duration pause = peer_wait = std::min(peer_wait * 1.5, absl::Milliseconds(500));
    if (!whole.ok()) {
      pause = std::min(kFirstRetry * (1 << std::min(errors, 10)), kLongestRetry);
      if (++errors >= kErrorsBeforeTrouble && !abandoned_) error_ = whole.status().message();
    }
    mutex_.AwaitWithTimeout(absl::Condition(&abandoned_), pause);
  }
  const absl::MutexLock lock(mutex_);
  idle_ = true;
}

bool Saver::AwaitIdle(absl::Duration timeout) const {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&idle_), timeout);
}

std::optional<std::string> Saver::trouble() const {
  const absl::MutexLock lock(mutex_);
  if (idle_) return std::nullopt;
  if (error_ || absl::Now() < deadline_) return error_;
  return absl::StrCat("the checkpoint in ", folder_, " was not whole after ",
                      absl::FormatDuration(timeout_),
                      ". Check that the store answers and that every node sees the same folder");
}

void Saver::Abandon() {
  const absl::MutexLock lock(mutex_);
  abandoned_ = true;
  error_.reset();  // It must not be taken for the next save's.
}

void Saver::SweepLater(SaveId newest, const v1::CommitCheckpointResponse& kept) {
  const absl::MutexLock lock(mutex_);
  sweep_ = {newest, {kept.keep().begin(), kept.keep().end()}};
  if (!std::exchange(swept_, false)) return;
  sweeper_ = std::jthread([this] {
    const absl::MutexLock sweeping(mutex_);
    while (const auto next = std::exchange(sweep_, std::nullopt)) {
      mutex_.unlock();
      const absl::Status status = Sweep(folder_, next->first, next->second);
      if (!status.ok()) {
        link_.Notify(v1::EVENT_KIND_WARNING,
                     absl::StrCat("old checkpoints stay: ", status.message()));
      }
      mutex_.lock();
    }
    swept_ = true;
  });
}

void Saver::AwaitSweep() const {
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&swept_), kSweepPatience);
}

}  // namespace ballast
