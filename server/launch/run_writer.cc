#include "server/launch/run_writer.h"

#include "common/proto.h"
#include "common/rpc.h"
#include "common/status.h"
#include "server/core/job.h"
#include "server/launch/run_views.h"

namespace ballast {
namespace {

constexpr int kRenewalsPerTimeout = 10;
// A worker's report waits for the next renewal.
constexpr absl::Duration kLongestPeriod = absl::Seconds(1);
// Every entry repeats the tails, so they must stay short.
constexpr size_t kSegmentBytes = 128 << 10;
constexpr int64_t kMostOutputSegments = 2048;

void Apply(const Change& change, RunState& state) {
  for (const auto& [id, job] : change.jobs) {
    if (IsActive(job) && !(state.has_job() && IsActive(state.job()))) {
      state.set_attempt(state.attempt() + 1);
      *state.mutable_attempt_spec() = state.lease().spec();
    }
    *state.mutable_job() = job;
  }
  for (const auto& [name, node] : change.nodes) (*state.mutable_nodes())[name] = node;
  for (const std::string& name : change.forgotten_nodes) state.mutable_nodes()->erase(name);
  for (const auto& [job, event] : change.events) {
    state.set_event_count(state.event_count() + 1);
    v1::Event& added = *state.mutable_events()->mutable_tail()->add_events() = event;
    added.set_sequence(state.event_count());
  }
}

// The worker's call is worth repeating, because another coordinator may follow.
absl::Status AsTransient(const absl::Status& status) {
  return status.ok() ? status : absl::UnavailableError(status.message());
}

}  // namespace

RunWriter::RunWriter(RunDirectory directory, RunEntry newest)
    : directory_(std::move(directory)),
      entry_(std::move(newest)),
      next_number_(entry_.number + 1) {}

absl::StatusOr<std::unique_ptr<RunWriter>> RunWriter::Claim(RunDirectory directory, RunEntry newest,
                                                            const Lease& lease) {
  std::unique_ptr<RunWriter> self(new RunWriter(std::move(directory), std::move(newest)));
  RETURN_IF_ERROR(self->Write([&](RunState& state) { *state.mutable_lease() = lease; }));
  self->renewer_ = std::jthread(
      &RunWriter::RenewUntilStopped, self.get(),
      std::min(absl::Seconds(lease.timeout_seconds()) / kRenewalsPerTimeout, kLongestPeriod));
  return self;
}

RunWriter::~RunWriter() {
  const absl::MutexLock lock(mutex_);
  stopping_ = write_wanted_ = true;
}

absl::Status RunWriter::SealFullTails(RunState& state) const {
  for (const auto& [name, history] : {std::pair(kEventHistory, state.mutable_events()),
                                      std::pair(kMetricHistory, state.mutable_metrics()),
                                      std::pair(kOutputHistory, state.mutable_output())}) {
    if (history->tail().ByteSizeLong() < kSegmentBytes) continue;
    RETURN_IF_ERROR(directory_.WriteSegment(name, history->next_segment(), history->tail()));
    history->set_next_segment(history->next_segment() + 1);
    history->clear_tail();
  }
  History& output = *state.mutable_output();
  if (output.next_segment() - output.first_segment() <= kMostOutputSegments)
    return absl::OkStatus();
  output.set_first_segment(output.first_segment() + 1);
  return directory_.DeleteSegment(kOutputHistory, output.first_segment() - 1);
}

absl::Status RunWriter::Write(absl::FunctionRef<void(RunState&)> edit) {
  const absl::MutexLock writing(write_mutex_);
  RunEntry next;
  RunState news;
  {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(status_);
    next = {next_number_++, entry_.state};
    news.Swap(&news_);
    news_bytes_ = 0;
  }
  RunState& state = next.state;
  absl::Status status = SealFullTails(state);
  if (news.has_progress()) state.clear_progress();
  state.MergeFrom(news);
  edit(state);
  for (auto each = state.mutable_workers()->begin(); each != state.mutable_workers()->end();) {
    each = FindWorker(state.job(), each->first) == nullptr ? state.mutable_workers()->erase(each)
                                                           : std::next(each);
  }
  *state.mutable_lease()->mutable_renew_time() = ToTimestamp(absl::Now());
  if (status.ok()) status = directory_.Append(next);

  const absl::MutexLock lock(mutex_);
  status_ = state.lease().released() ? absl::AbortedError("the coordinator has stopped") : status;
  if (status.ok()) entry_ = std::move(next);
  return status;
}

void RunWriter::RenewUntilStopped(absl::Duration period) {
  do {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&write_wanted_), period);
    if (stopping_) return;
    write_wanted_ = false;
  } while (Write([](RunState&) {}).ok());
}

absl::Status RunWriter::SetAddress(const std::string& address) {
  return Write([&](RunState& state) { state.mutable_lease()->set_address(address); });
}

absl::Status RunWriter::Release() {
  return Write([](RunState& state) {
    state.mutable_lease()->set_released(true);
    state.mutable_lease()->clear_address();
    if (!state.job().workers().empty() || state.job().target() == v1::JOB_STATE_RUNNING) return;
    // The nodes leave too, with nobody to tell. The next launch must place no worker on them.
    for (auto& [name, node] : *state.mutable_nodes()) {
      node.mutable_node()->set_state(v1::NODE_STATE_LOST);
    }
  });
}

absl::Status RunWriter::Refresh(RunEntry& entry) const {
  const absl::MutexLock lock(mutex_);
  if (entry_.number > entry.number) entry = entry_;
  return status_;
}

Change RunWriter::Load() const {
  const absl::MutexLock lock(mutex_);
  return RecordsOf(entry_.state);
}

v1::Standing RunWriter::LoadProgress() const {
  const absl::MutexLock lock(mutex_);
  return entry_.state.progress();
}

absl::Status RunWriter::Commit(const Change& change) {
  return AsTransient(Write([&](RunState& state) { Apply(change, state); }));
}

void RunWriter::NoteBytes(size_t count) {
  news_bytes_ += count;
  write_wanted_ = write_wanted_ || news_bytes_ >= kSegmentBytes;
}

void RunWriter::Add(const v1::ReportWorkerRequest& report, int64_t step) {
  const absl::MutexLock lock(mutex_);
  (*news_.mutable_workers())[report.key().worker()] = report.status();
  if (report.has_standing() && report.standing().step() == step) {
    *news_.mutable_progress() = report.standing();
  }
  if (report.points().empty() && !report.has_rewound_to()) return;
  v1::ReportWorkerRequest& kept = *news_.mutable_metrics()->mutable_tail()->add_reports();
  if (report.has_rewound_to()) kept.set_rewound_to(report.rewound_to());
  *kept.mutable_points() = report.points();
  points_number_ = next_number_;
  NoteBytes(kept.ByteSizeLong());
}

absl::Status RunWriter::AwaitDurable() {
  const absl::MutexLock lock(mutex_);
  const auto over = [this, wanted = points_number_] {
    mutex_.AssertReaderHeld();
    return entry_.number >= wanted || !status_.ok();
  };
  // The store may hang, and the caller has given up by then.
  if (!mutex_.AwaitWithTimeout(absl::Condition(&over), kCallTimeout)) {
    return absl::UnavailableError(directory_.uri() + " does not answer");
  }
  return AsTransient(status_);
}

void RunWriter::Add(const v1::LogChunk& chunk) {
  const absl::MutexLock lock(mutex_);
  *news_.mutable_output()->mutable_tail()->add_chunks() = chunk;
  NoteBytes(chunk.data().size());
}

}  // namespace ballast
