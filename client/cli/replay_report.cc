#include "client/cli/replay_report.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <cmath>
#include <fstream>
#include <ranges>

#include "client/cli/output.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr int kSamplesShown = 16;
constexpr int kGradientsShown = 10;

// See worker/engine/audit/trace.h.
enum Field : uint8_t { kStep, kCall, kReplica, kKind, kName, kValue, kFields };

int64_t Integer(std::string_view text) {
  int64_t number = 0;
  return absl::SimpleAtoi(text, &number) ? number : 0;
}

double Real(std::string_view text) {
  double number = 0;
  return absl::SimpleAtod(text, &number) ? number : std::nan("");
}

void AddLine(const std::vector<std::string>& line, v1::ReplayReport& report) {
  const auto call = static_cast<int>(Integer(line[kCall]));
  if (line[kKind] == "indices") {
    v1::ReplayReport::Replica& replica = *report.add_replicas();
    replica.set_call(call);
    replica.set_replica(static_cast<int>(Integer(line[kReplica])));
    for (const std::string_view index : absl::StrSplit(line[kValue], ' ', absl::SkipEmpty())) {
      replica.add_samples(Integer(index));
    }
  } else if (line[kKind] == "mean" && !report.replicas().empty()) {
    report.mutable_replicas()->rbegin()->set_loss(Real(line[kValue]));
  } else if (line[kKind] == "norm") {
    v1::ReplayReport::Gradient& gradient = *report.add_gradients();
    gradient.set_call(call);
    gradient.set_parameter(ValidUtf8(line[kName]));
    gradient.set_norm(Real(line[kValue]));
  }
}

Cell NumberCell(double value) {
  return {absl::StrFormat("%.6g", value), std::isfinite(value) ? Style::kPlain : Style::kRed};
}

std::string SamplesText(const v1::ReplayReport::Replica& replica) {
  const int more = replica.samples_size() - kSamplesShown;
  const auto end = replica.samples().end() - std::max(0, more);
  return absl::StrCat(absl::StrJoin(replica.samples().begin(), end, " "),
                      more > 0 ? absl::StrFormat(" and %d more, which --json has", more) : "");
}

}  // namespace

absl::StatusOr<v1::ReplayReport> ReadReplayReport(const std::filesystem::path& report_file,
                                                  const std::filesystem::path& trace_file) {
  v1::ReplayReport report;
  if (std::ifstream file(report_file, std::ios::binary); !file || !report.ParseFromIstream(&file)) {
    return absl::AbortedError("the program ended before it joined the replay");
  }
  std::ifstream trace(trace_file);
  for (std::string text; std::getline(trace, text);) {
    const std::vector<std::string> line = absl::StrSplit(text, '\t');
    if (line.size() == kFields) AddLine(line, report);
  }
  std::ranges::stable_sort(*report.mutable_gradients(), std::greater(), [](const auto& each) {
    return std::isnan(each.norm()) ? INFINITY : each.norm();
  });
  return report;
}

void PrintReplayReport(const v1::ReplayReport& report) {
  Table summary;
  if (report.has_first_differing_step()) {
    summary.Add({"bits",
                 {absl::StrFormat("differ from the run's at step %d: %s",
                                  report.first_differing_step(), report.difference()),
                  Style::kYellow}});
  } else {
    summary.Add({"bits", "the same as the run's in " + Count(report.steps_matched(), "step")});
  }
  if (report.has_checkpoint()) {
    summary.Add({"checkpoint", report.checkpoint().uri()});
    summary.Add({"digest", report.checkpoint().digest()});
  }
  summary.Print();
  if (report.replicas().empty()) return;

  Table replicas({"CALL", "REPLICA", "LOSS", "SAMPLES"});
  for (const v1::ReplayReport::Replica& each : report.replicas()) {
    replicas.Add({absl::StrCat(each.call()), absl::StrCat(each.replica()), NumberCell(each.loss()),
                  SamplesText(each)});
  }
  Print("");
  replicas.Print();
  Table gradients({"CALL", "LARGEST GRADIENTS", "NORM"});
  for (const v1::ReplayReport::Gradient& each :
       report.gradients() | std::views::take(kGradientsShown)) {
    gradients.Add({absl::StrCat(each.call()), each.parameter(), NumberCell(each.norm())});
  }
  Print("");
  gradients.Print();
}

}  // namespace ballast::cli
