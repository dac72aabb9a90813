#include "server/launch/run_views.h"

#include "common/log_lines.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/core/views.h"

namespace ballast {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(500);
// By then another node would have taken over. It also allows for clocks that differ.
constexpr int kTimeoutsUntilAbandoned = 3;

bool IsAbandoned(const RunState& state) {
  const Lease& lease = state.lease();
  // The last launch to leave has seen every worker end.
  if (lease.released() && state.job().workers().empty()) return true;
  return absl::Now() - FromTimestamp(lease.renew_time()) >
         kTimeoutsUntilAbandoned * absl::Seconds(lease.timeout_seconds());
}

// As the coordinator's database does.
void AddPoints(const v1::ReportWorkerRequest& report, std::map<int64_t, v1::Point>& points) {
  if (report.has_rewound_to()) points.erase(points.upper_bound(report.rewound_to()), points.end());
  for (const v1::Point& point : report.points()) {
    auto& values = *points.try_emplace(point.step(), point).first->second.mutable_values();
    for (const auto& [name, value] : point.values()) values[name] = value;
  }
}

bool IsWanted(const v1::StreamLogsRequest& request, const v1::LogLine& line) {
  return (!request.has_worker() || request.worker() == line.worker()) &&
         (!request.has_rank() || request.rank() == line.rank());
}

}  // namespace

Change RecordsOf(const RunState& state) {
  Change change;
  if (state.has_job()) change.jobs[state.job().id()] = state.job();
  change.nodes.insert(state.nodes().begin(), state.nodes().end());
  return change;
}

v1::Job ViewRun(const RunState& state) {
  Cluster cluster({});
  cluster.Apply(RecordsOf(state));
  for (const auto& [id, status] : state.workers()) {
    cluster.Apply({.worker_heartbeat = WorkerHeartbeat{state.job().id(), id, {}, status}});
  }
  v1::Job job = ViewJob(cluster, *cluster.job(state.job().id()), kAdminName);
  AddProgress(state.progress(), job);
  // The scheduler's reason would point to `ballast nodes`, which a launch has not got.
  const bool has_nodes = std::ranges::any_of(cluster.nodes(), [](const auto& each) {
    return each.second.node().state() == v1::NODE_STATE_READY;
  });
  if (job.state() == v1::JOB_STATE_QUEUED && !has_nodes) job.set_message("waiting for nodes");
  return job;
}

absl::Status RunReader::Refresh() {
  RETURN_IF_ERROR(directory_.Refresh(entry_));
  if (entry_.state.has_job()) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("no job has been started in ", directory_.uri(), ". See `ballast launch`"));
}

absl::StatusOr<v1::Job> RunReader::Get() {
  RETURN_IF_ERROR(Refresh());
  const RunState& state = entry_.state;
  v1::Job job = ViewRun(state);
  if (!IsActive(state.job()) || !IsAbandoned(state)) return job;
  job.set_state(v1::JOB_STATE_QUEUED);
  job.set_message(
      absl::StrCat("no launch has run it for ",
                   HumanDuration(absl::Now() - FromTimestamp(state.lease().renew_time())),
                   ". The next goes on from its newest checkpoint"));
  job.clear_workers();
  job.clear_stepping();
  job.clear_samples_per_second();
  return job;
}

absl::StatusOr<v1::ListEventsResponse> RunReader::Events() {
  RETURN_IF_ERROR(Refresh());
  v1::ListEventsResponse all;
  HistoryCursor cursor;
  RETURN_IF_ERROR(directory_.ReadHistory(
      kEventHistory, entry_.state.events(), cursor,
      [&](const Segment& each) { all.mutable_events()->MergeFrom(each.events()); }));
  return all;
}

absl::StatusOr<v1::ListMetricsResponse> RunReader::Metrics() {
  RETURN_IF_ERROR(Refresh());
  std::map<int64_t, v1::Point> points;
  HistoryCursor cursor;
  RETURN_IF_ERROR(directory_.ReadHistory(
      kMetricHistory, entry_.state.metrics(), cursor, [&](const Segment& each) {
        for (const v1::ReportWorkerRequest& report : each.reports()) AddPoints(report, points);
      }));
  v1::ListMetricsResponse all;
  for (auto& [step, point] : points) *all.add_points() = std::move(point);
  return all;
}

absl::StatusOr<v1::ListCheckpointsResponse> RunReader::Checkpoints() {
  RETURN_IF_ERROR(Refresh());
  v1::ListCheckpointsResponse all;
  *all.mutable_checkpoints() = entry_.state.job().checkpoints();
  return all;
}

absl::StatusOr<bool> RunReader::AwaitNews() {
  const int64_t known = entry_.number;
  while (entry_.number == known) {
    if (!IsActive(entry_.state.job()) || IsAbandoned(entry_.state)) return false;
    absl::SleepFor(kPollPeriod);
    RETURN_IF_ERROR(Refresh());
  }
  return true;
}

absl::StatusOr<v1::Job> RunReader::Wait() {
  RETURN_IF_ERROR(Refresh());
  for (bool more = true; more;) {
    ASSIGN_OR_RETURN(more, AwaitNews());
  }
  return Get();
}

absl::Status RunReader::Logs(const v1::StreamLogsRequest& request,
                             absl::FunctionRef<void(const v1::StreamLogsResponse&)> on_lines) {
  RETURN_IF_ERROR(Refresh());
  // By worker. An agent sends a chunk again if it gets no answer.
  std::map<int, int64_t> last_offsets;
  // Kept back until all is read, because a later line may take the place of one.
  std::map<int, v1::LogLine> unfinished;
  int64_t sequence = 0;
  v1::StreamLogsResponse batch;
  const auto send = [&] {
    if (!batch.lines().empty()) on_lines(batch);
    batch.Clear();
  };
  const auto read = [&](const Segment& segment) {
    for (const v1::LogChunk& chunk : segment.chunks()) {
      int64_t& last = last_offsets.try_emplace(chunk.key().worker(), -1).first->second;
      for (auto& [offset, line] : SplitLines(chunk)) {
        if (offset <= last) continue;
        if (!line.unfinished()) last = offset;
        line.set_sequence(++sequence);
        unfinished.erase(line.worker());
        if (!IsWanted(request, line)) continue;
        (line.unfinished() ? unfinished[line.worker()] : *batch.add_lines()) = line;
      }
    }
    send();
  };
  HistoryCursor cursor;
  for (bool more = true; more;) {
    RETURN_IF_ERROR(directory_.ReadHistory(kOutputHistory, entry_.state.output(), cursor, read));
    for (const auto& [worker, line] : std::exchange(unfinished, {})) *batch.add_lines() = line;
    send();
    ASSIGN_OR_RETURN(more, request.follow() ? AwaitNews() : false);
  }
  return absl::OkStatus();
}

}  // namespace ballast
