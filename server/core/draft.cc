#include "server/core/draft.h"

#include "common/proto.h"
#include "common/text.h"
#include "server/core/job.h"

namespace ballast {
namespace {

constexpr int kMostSameBitsReasons = 20;
constexpr int kMostWarnings = 10;
constexpr size_t kLongestWarning = 1000;

template <typename Record>
bool Unchanged(const Record* before, const Record& after) {
  return before != nullptr && CanonicalBytes(*before) == CanonicalBytes(after);
}

int64_t LastReportedStep(const Cluster& cluster, const JobRecord& job) {
  int64_t step = SavedStep(job);
  for (const WorkerRecord& worker : job.workers()) {
    const WorkerHeartbeat* heartbeat = cluster.heartbeat(job.id(), worker.id());
    if (heartbeat != nullptr) step = std::max(step, heartbeat->status.step());
  }
  return step;
}

// The first ones stay, so that a flood of one kind does not hide a mistake in the settings.
void RememberWarning(JobRecord& job, v1::Event event) {
  event.set_message(ValidUtf8(FirstLine(event.message()).substr(0, kLongestWarning)));
  auto& warnings = *job.mutable_warnings();
  if (std::ranges::count(warnings, event.message(), &v1::Event::message) > 0) return;
  if (warnings.size() == kMostWarnings) warnings.erase(warnings.begin() + (kMostWarnings / 2));
  warnings.Add(std::move(event));
  job.set_warning_count(job.warning_count() + 1);
}

}  // namespace

const JobRecord& Draft::Current(const JobRecord& job) const {
  const auto edited = change_.jobs.find(job.id());
  return edited == change_.jobs.end() ? job : edited->second;
}

const NodeRecord& Draft::Current(const NodeRecord& node) const {
  const auto edited = change_.nodes.find(node.node().name());
  return edited == change_.nodes.end() ? node : edited->second;
}

JobRecord& Draft::Edit(const JobRecord& job) {
  return change_.jobs.try_emplace(job.id(), job).first->second;
}

NodeRecord& Draft::Edit(const NodeRecord& node) {
  return change_.nodes.try_emplace(node.node().name(), node).first->second;
}

void Draft::Record(const JobRecord& job, v1::EventKind kind, std::string message) {
  v1::Event event;
  *event.mutable_time() = ToTimestamp(now_);
  event.set_kind(kind);
  event.set_step(LastReportedStep(cluster_, job));
  event.set_message(std::move(message));
  if (kind == v1::EVENT_KIND_WARNING) RememberWarning(Edit(job), event);
  change_.events.push_back({job.id(), std::move(event)});
}

void Draft::Note(const JobRecord& job, const std::string& message) {
  Record(job, v1::EVENT_KIND_NOTE, message);
  change_.notes.push_back(message);
}

void Draft::EndSameBits(JobRecord& job, const std::string& reason) {
  if (Contains(job.same_bits_ended_by(), reason)) return;
  if (job.same_bits_ended_by_size() < kMostSameBitsReasons) job.add_same_bits_ended_by(reason);
  Record(job, v1::EVENT_KIND_SAME_BITS_ENDED, reason);
  change_.notes.push_back(reason + "; the result may differ from an undisturbed run's");
}

Change Draft::Finish() && {
  std::erase_if(change_.jobs, [this](const auto& entry) {
    return Unchanged(cluster_.job(entry.first), entry.second);
  });
  std::erase_if(change_.nodes, [this](const auto& entry) {
    return Unchanged(cluster_.node(entry.first), entry.second);
  });
  for (auto& [id, job] : change_.jobs) {
    const JobRecord* before = cluster_.job(id);
    if (before != nullptr && before->state() == v1::JOB_STATE_RUNNING) {
      const double held = absl::ToDoubleSeconds(now_ - FromTimestamp(before->update_time()));
      job.set_running_seconds(before->running_seconds() + std::max(0.0, held));
    }
    *job.mutable_update_time() = ToTimestamp(now_);
  }
  return std::move(change_);
}

}  // namespace ballast
