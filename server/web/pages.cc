#include "server/web/pages.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "server/rpc/comparison.h"
#include "server/rpc/job_queries.h"
#include "server/web/cluster_statistics.h"

namespace ballast {
namespace {

using Json = nlohmann::json;

constexpr int kRowsPerTable = 50;
constexpr int kNodesPerPage = 100;
constexpr int kSpansPerCurve = 1000;
constexpr int kRecentSteps = 100;
constexpr int kLogLines = 300;
// Of the newest events, few of the many about saves are shown, so that they crowd out no failure.
constexpr int kEventsRead = 20'000;
constexpr int kEventsShown = 500;
constexpr int kSavesShown = 30;

std::string Text(const Query& query, const std::string& name) {
  return query.contains(name) ? query.at(name) : "";
}

int64_t Number(const Query& query, const std::string& name, int64_t fallback) {
  int64_t number = 0;
  return absl::SimpleAtoi(Text(query, name), &number) ? number : fallback;
}

Json AsJson(const google::protobuf::Message& message) { return Json::parse(ToJson(message)); }

template <typename Messages>
Json AsArray(const Messages& messages) {
  Json array = Json::array();
  for (const auto& message : messages) array.push_back(AsJson(message));
  return array;
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// Without what a table does not show and may be large.
Json AsRow(v1::Job job) {
  const int workers = job.workers_size();
  const int priority = job.spec().priority();
  job.clear_workers();
  job.clear_spec();
  job.clear_training();
  job.clear_failure();
  job.clear_warnings();
  Json row = AsJson(job);
  row["worker_count"] = workers;
  row["priority"] = priority;
  return row;
}

// The first jobs in that state, in the order in which the scheduler serves them.
std::vector<std::string> Foremost(const Cluster& cluster, v1::JobState state,
                                  const std::string& name) {
  std::vector<const JobRecord*> jobs;
  for (const auto& [serial, job] : cluster.active_jobs()) {
    if (job->state() == state && job->spec().name().find(name) != std::string::npos) {
      jobs.push_back(job);
    }
  }
  const auto end = jobs.begin() + std::min<int64_t>(kRowsPerTable, std::ssize(jobs));
  std::ranges::partial_sort(jobs, end, {}, [](const JobRecord* job) {
    return std::pair(-int64_t{job->spec().priority()}, job->ticket());
  });
  std::vector<std::string> ids;
  for (auto job = jobs.begin(); job != end; ++job) ids.push_back((*job)->id());
  return ids;
}

void AddExtremes(const Span::Extremes& extremes, Json& curve) {
  for (const auto& [step, value] : PointsOf(extremes)) {
    curve["x"].push_back(step);
    curve["y"].push_back(value);
  }
}

absl::StatusOr<Json> TimeOf(Coordinator& coordinator, const std::string& id, int64_t first,
                            int64_t last) {
  ASSIGN_OR_RETURN(const std::vector<Span> spans,
                   coordinator.telemetry().Spans(id, first, last, 8));
  Span all;
  for (const Span& span : spans) Extend(all, span);
  Json time = AsJson(all.seconds());
  time["steps"] = all.timed_steps();
  return time;
}

}  // namespace

absl::StatusOr<std::string> JobsPage(Coordinator& coordinator, const Caller& caller,
                                     const Query& query) {
  const std::string name = Text(query, "name");
  Json page;
  for (const v1::JobState state : {v1::JOB_STATE_RUNNING, v1::JOB_STATE_QUEUED}) {
    Json& rows = page[ShortName(state)] = Json::array();
    for (const std::string& id :
         coordinator.Read([&](const Cluster& cluster) { return Foremost(cluster, state, name); })) {
      if (auto job = DescribeJob(coordinator, caller, id); job.ok()) rows.push_back(AsRow(*job));
    }
  }
  v1::ListJobsRequest request;
  request.set_page_size(kRowsPerTable);
  request.set_page_token(Text(query, "page"));
  if (!name.empty()) {
    request.set_name(absl::StrCat(
        "*", absl::StrReplaceAll(name, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}}),
        "*"));
  }
  for (int state = v1::JOB_STATE_PAUSED; state <= v1::JobState_MAX; ++state) {
    request.add_states(static_cast<v1::JobState>(state));
  }
  ASSIGN_OR_RETURN(const v1::ListJobsResponse rest, FindJobs(coordinator, caller, request));
  page["rest"] = Json::array();
  for (const v1::Job& job : rest.jobs()) page["rest"].push_back(AsRow(job));
  page["next_page"] = rest.next_page_token();

  const ClusterStatistics statistics = coordinator.Read(CountCluster);
  for (const auto& [state, count] : statistics.jobs) page["job_counts"][ShortName(state)] = count;
  page["slots"] = {{"ready", 0}, {"busy", 0}, {"wanted", 0}};
  for (const auto& [device, slots] : statistics.slots) {
    for (const auto& [key, count] :
         {std::pair("ready", slots.ready), {"busy", slots.busy}, {"wanted", slots.wanted}}) {
      page["slots"][key] = page["slots"][key].get<int64_t>() + count;
    }
  }
  return Dump(page);
}

absl::StatusOr<std::string> NodesPage(Coordinator& coordinator, const Caller& /*caller*/,
                                      const Query& query) {
  std::vector<v1::Node> nodes;
  Json page = {{"jobs", Json::object()}, {"next_page", ""}};
  coordinator.Read([&](const Cluster& cluster) {
    auto entry = cluster.nodes().upper_bound(Text(query, "page"));
    for (; entry != cluster.nodes().end() && nodes.size() < kNodesPerPage; ++entry) {
      nodes.push_back(ViewNode(cluster, entry->second));
      for (const std::string& id : cluster.JobsOn(entry->first)) {
        page["jobs"][id] = cluster.job(id)->spec().name();
      }
    }
    if (entry != cluster.nodes().end()) page["next_page"] = nodes.back().name();
  });
  page["nodes"] = AsArray(nodes);
  return Dump(page);
}

absl::StatusOr<std::string> JobPage(Coordinator& coordinator, const Caller& caller,
                                    const Query& query) {
  ASSIGN_OR_RETURN(const std::string id,
                   ResolveJob(coordinator, caller, Text(query, "job"), Intent::kRead));
  ASSIGN_OR_RETURN(v1::Job job, DescribeJob(coordinator, caller, id));
  job.mutable_spec()->clear_env();
  std::vector<v1::Checkpoint> kept;
  RETURN_IF_ERROR(coordinator.ReadJob(id, [&](const Cluster&, const JobRecord& record) {
    const auto& all = record.checkpoints();
    kept.assign(all.rbegin(), all.rbegin() + std::min(all.size(), kEventsShown));
  }));
  ASSIGN_OR_RETURN(std::vector<v1::Event> events,
                   coordinator.journal().NewestEvents(id, kEventsRead));
  int saves = 0;
  std::erase_if(events, [&](const v1::Event& event) {
    return event.kind() == v1::EVENT_KIND_CHECKPOINT && ++saves > kSavesShown;
  });
  events.resize(std::min<size_t>(events.size(), kEventsShown));

  Json page = {{"job", AsJson(job)}, {"checkpoints", AsArray(kept)}, {"events", AsArray(events)}};
  coordinator.Read([&](const Cluster& cluster) {
    // It may have been deleted.
    const JobRecord* parent = cluster.job(job.parent().job_id());
    if (parent != nullptr) page["parent_name"] = parent->spec().name();
  });
  const absl::Duration since = absl::Now() - FromTimestamp(job.update_time());
  page["running_seconds"] =
      job.running_seconds() +
      (job.state() == v1::JOB_STATE_RUNNING ? absl::ToDoubleSeconds(since) : 0);
  ASSIGN_OR_RETURN(page["all_steps"], TimeOf(coordinator, id, 0, job.step()));
  ASSIGN_OR_RETURN(
      page["recent_steps"],
      TimeOf(coordinator, id, std::max<int64_t>(0, job.step() - kRecentSteps + 1), job.step()));
  return Dump(page);
}

absl::StatusOr<std::string> CurvesPage(Coordinator& coordinator, const Caller& caller,
                                       const Query& query) {
  ASSIGN_OR_RETURN(const std::string id,
                   ResolveJob(coordinator, caller, Text(query, "job"), Intent::kRead));
  ASSIGN_OR_RETURN(const v1::Standing progress, coordinator.telemetry().Progress(id));
  const int64_t last =
      std::clamp<int64_t>(Number(query, "to", progress.step()), 0, progress.step());
  const int64_t first = std::clamp<int64_t>(Number(query, "from", 0), 0, last);
  ASSIGN_OR_RETURN(const std::vector<Span> spans,
                   coordinator.telemetry().Spans(id, first, last, kSpansPerCurve));
  Json page = {{"metrics", Json::object()},
               {"last_step", last},
               {"not_finite", Json::array()},
               {"audits", Json::array()},
               {"workers", {{"x", Json::array()}, {"y", Json::array()}}}};
  for (const Span& span : spans) {
    for (const auto& [name, extremes] : span.values()) AddExtremes(extremes, page["metrics"][name]);
    for (const auto& [name, step] : span.not_finite()) page["not_finite"].push_back({name, step});
    if (span.audited_step() > 0) page["audits"].push_back(span.audited_step());
    AddExtremes(span.workers(), page["workers"]);
  }
  return Dump(page);
}

absl::StatusOr<std::string> ComparePage(Coordinator& coordinator, const Caller& caller,
                                        const Query& query) {
  v1::CompareJobsRequest request;
  const std::string jobs = ValidUtf8(Text(query, "jobs"));
  for (const std::string_view job : absl::StrSplit(jobs, ',', absl::SkipEmpty())) {
    request.add_jobs(job);
  }
  request.set_curve_metric(ValidUtf8(Text(query, "metric")));
  ASSIGN_OR_RETURN(const v1::Comparison comparison,
                   Compare(coordinator, caller, request, /*with_env=*/false));
  return Dump(AsJson(comparison));
}

absl::StatusOr<std::string> LogsPage(Coordinator& coordinator, const Caller& caller,
                                     const Query& query) {
  ASSIGN_OR_RETURN(const std::string id,
                   ResolveJob(coordinator, caller, Text(query, "job"), Intent::kRead));
  ASSIGN_OR_RETURN(const int64_t tail, coordinator.logs().StartOfTail(id, kLogLines));
  ASSIGN_OR_RETURN(
      const std::vector<v1::LogLine> lines,
      coordinator.logs().Lines(id, {}, std::max(tail, Number(query, "after", 0)), kLogLines));
  return Dump({{"lines", AsArray(lines)}});
}

}  // namespace ballast
