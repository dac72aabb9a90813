#include "server/rpc/comparison.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "common/status.h"
#include "server/rpc/job_queries.h"
#include "spec/changes.h"
#include "spec/retention.h"

namespace ballast {
namespace {

constexpr int kMostJobs = 64;
constexpr int kSpansPerCurve = 1000;

std::string CommandLine(const v1::JobSpec& spec) {
  return absl::StrJoin(spec.command(), " ", [](std::string* out, const std::string& word) {
    const bool is_plain = !word.empty() && word.find_first_of(" \t\n'\"\\$") == std::string::npos;
    *out += is_plain ? word : "'" + absl::StrReplaceAll(word, {{"'", R"('\'')"}}) + "'";
  });
}

std::map<std::string, std::string> SettingsOf(const v1::Job& job) {
  v1::JobSpec spec = job.spec();
  if (job.has_training()) *spec.mutable_training() = job.training();
  *spec.mutable_checkpoint() = job.checkpoint();
  spec.clear_name();
  spec.clear_env();
  std::map<std::string, std::string> settings = FieldsOf(spec);
  settings["command"] = CommandLine(spec);
  settings["directory"] = job.directory();
  settings["platform"] = job.platform();
  for (const auto& [name, value] : job.spec().env()) settings["env." + name] = value;
  return settings;
}

void AddSettings(v1::Comparison& comparison) {
  const int count = comparison.jobs_size();
  std::map<std::string, std::vector<std::string>> rows;
  for (int i = 0; i < count; ++i) {
    for (const auto& [name, value] : SettingsOf(comparison.jobs(i))) {
      rows.try_emplace(name, count).first->second[i] = value;
    }
  }
  for (const auto& [name, values] : rows) {
    if (std::ranges::count(values, values[0]) == count) continue;
    v1::Comparison::Setting& setting = *comparison.add_settings();
    setting.set_name(name);
    setting.mutable_values()->Assign(values.begin(), values.end());
  }
}

bool MeasuresNoResult(std::string_view metric) {
  return metric == "lr" || metric == "loss_scale" || metric.ends_with("grad_norm") ||
         (metric.starts_with("eval_") && metric.ends_with("_count"));
}

// `wholes` has a span for each job, of all its steps.
void AddMetrics(const std::vector<Span>& wholes, v1::Comparison& comparison) {
  const int count = comparison.jobs_size();
  std::map<std::string, std::vector<v1::Comparison::Summary>> rows;
  for (int i = 0; i < count; ++i) {
    for (const auto& [name, value] : comparison.jobs(i).metrics()) {
      rows.try_emplace(name, count).first->second[i].set_last(value);
    }
    for (const auto& [name, extremes] : wholes[i].values()) {
      v1::Comparison::Summary& summary = rows.try_emplace(name, count).first->second[i];
      if (MeasuresNoResult(name)) continue;
      summary.mutable_lowest()->set_value(extremes.min());
      summary.mutable_lowest()->set_step(extremes.min_step());
      summary.mutable_highest()->set_value(extremes.max());
      summary.mutable_highest()->set_step(extremes.max_step());
    }
  }
  for (const auto& [name, values] : rows) {
    v1::Comparison::Metric& metric = *comparison.add_metrics();
    metric.set_name(name);
    metric.set_best(BestOf(name, comparison.jobs()));
    metric.mutable_values()->Assign(values.begin(), values.end());
  }
}

}  // namespace

absl::StatusOr<v1::Comparison> Compare(Coordinator& coordinator, const Caller& caller,
                                       const v1::CompareJobsRequest& request, bool with_env) {
  if (request.jobs().empty() || request.jobs_size() > kMostJobs) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a comparison takes from 1 to %d jobs, not %d", kMostJobs, request.jobs_size()));
  }
  v1::Comparison comparison;
  comparison.set_curve_metric(request.curve_metric().empty() ? "loss" : request.curve_metric());
  std::vector<Span> wholes;
  for (const std::string& reference : request.jobs()) {
    ASSIGN_OR_RETURN(const std::string id,
                     ResolveJob(coordinator, caller, reference, Intent::kRead));
    v1::Job& job = *comparison.add_jobs();
    ASSIGN_OR_RETURN(job, DescribeJob(coordinator, caller, id));
    if (!with_env) job.mutable_spec()->clear_env();
    ASSIGN_OR_RETURN(const std::vector<Span> spans,
                     coordinator.telemetry().Spans(id, 0, job.step(), kSpansPerCurve));
    Span& whole = wholes.emplace_back();
    v1::Comparison::Curve& curve = *comparison.add_curves();
    for (const Span& span : spans) {
      Extend(whole, span);
      const auto extremes = span.values().find(comparison.curve_metric());
      if (extremes == span.values().end()) continue;
      for (const auto& [step, value] : PointsOf(extremes->second)) {
        curve.add_steps(step);
        curve.add_values(value);
      }
    }
  }
  AddSettings(comparison);
  AddMetrics(wholes, comparison);
  return comparison;
}

}  // namespace ballast
