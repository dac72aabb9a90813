#include "client/cli/display.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <iostream>

#include "client/cli/output.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr absl::Duration kPlainLinePeriod = absl::Seconds(5);

bool IsWorthALine(const v1::Event& event) {
  switch (event.kind()) {
    case v1::EVENT_KIND_RESTORE:
    case v1::EVENT_KIND_REPAIR:
    case v1::EVENT_KIND_ROLLBACK:
    case v1::EVENT_KIND_WORKER_LOST:
    case v1::EVENT_KIND_FAILURE:
    case v1::EVENT_KIND_PREEMPTION:
    case v1::EVENT_KIND_SAME_BITS_ENDED:
    case v1::EVENT_KIND_WARNING:
      return true;
    default:
      return false;
  }
}

}  // namespace

Display::~Display() {
  for (const v1::LogLine& line : tracebacks_.Flush()) PrintLine(LogText(line), !keep_stdout_);
}

void Display::Output(const v1::LogLine& line) {
  std::vector<v1::LogLine> lines;
  {
    const absl::MutexLock lock(mutex_);
    bars_.erase(line.worker());
    if (line.unfinished()) {
      if (!absl::StripAsciiWhitespace(line.text()).empty()) bars_[line.worker()] = LogText(line);
      DrawStatus();
      return;
    }
    lines = tracebacks_.Add(line);
  }
  for (const v1::LogLine& each : lines) PrintLine(LogText(each), !keep_stdout_);
}

void Display::DrawStatus() const { line_.Draw(bars_.empty() ? status_ : bars_.begin()->second); }

void Display::Show(const v1::Event& event) {
  // The rest is a traceback, which the worker has printed.
  if (IsWorthALine(event)) Remark(FirstLine(event.message()));
}

void Display::PrintLine(std::string_view text, bool to_stdout) {
  const absl::MutexLock lock(mutex_);
  line_.Draw("");
  to_stdout ? Print(text) : Say(text);
  std::cout.flush();
  DrawStatus();
}

void Display::Update(const v1::Job& job) {
  const absl::MutexLock lock(mutex_);
  // A lost worker never ends its line.
  std::erase_if(bars_, [&](const auto& bar) {
    return std::ranges::count(job.workers(), bar.first, &v1::Worker::id) == 0;
  });
  const bool training = job.samples_per_second() > 0;
  const std::string status = training ? Progress(job) : job.message();
  const bool due = training ? absl::Now() > next_plain_line_ : status != status_;
  status_ =
      job.state() == v1::JOB_STATE_RUNNING || job.state() == v1::JOB_STATE_QUEUED ? status : "";
  DrawStatus();
  if (line_.visible() || !due || status_.empty()) return;
  Say(status_);
  if (training) next_plain_line_ = absl::Now() + kPlainLinePeriod;
}

std::string Display::Progress(const v1::Job& job) const {
  const bool has_bar = line_.visible() && job.total_steps() > 0;
  std::string text = has_bar ? StatusLine::Bar(job.step(), job.total_steps()) + " " : "";
  absl::StrAppend(&text, "step ", StepText(job));
  if (job.metrics().contains("loss")) {
    absl::StrAppendFormat(&text, "  loss %.4g", job.metrics().at("loss"));
  }
  absl::StrAppendFormat(&text, "  %.0f samples/s", job.samples_per_second());
  // The length of a run over streams may not be known.
  if (job.total_steps() == 0) return text;
  const double samples_left =
      static_cast<double>(job.total_steps() - job.step()) * job.training().global_batch();
  absl::StrAppendFormat(&text, "  %s left",
                        HumanDuration(absl::Seconds(samples_left / job.samples_per_second())));
  return text;
}

}  // namespace ballast::cli
