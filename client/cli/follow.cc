#include "client/cli/follow.h"

#include <absl/strings/str_format.h>
#include <absl/synchronization/mutex.h>

#include <iostream>
#include <thread>

#include "client/cli/output.h"
#include "client/cli/status_line.h"
#include "common/daemon.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr absl::Duration kPlainLinePeriod = absl::Seconds(5);

// A status line that stays below the other lines on a terminal, and is repeated now and then in a
// file.
class Display {
 public:
  void Line(std::string_view text, bool to_stdout) {
    const absl::MutexLock lock(mutex_);
    line_.Draw("");
    to_stdout ? Print(text) : Say(text);
    std::cout.flush();
    line_.Draw(status_);
  }

  void Update(const v1::Job& job) {
    const absl::MutexLock lock(mutex_);
    const bool training = job.samples_per_second() > 0;
    const std::string status = training ? Progress(job) : job.message();
    const bool due = training ? absl::Now() > next_plain_line_ : status != status_;
    status_ =
        job.state() == v1::JOB_STATE_RUNNING || job.state() == v1::JOB_STATE_QUEUED ? status : "";
    line_.Draw(status_);
    if (line_.visible() || !due || status_.empty()) return;
    Say(status_);
    if (training) next_plain_line_ = absl::Now() + kPlainLinePeriod;
  }

 private:
  std::string Progress(const v1::Job& job) const {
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

  StatusLine line_;
  absl::Mutex mutex_;
  std::string status_;
  absl::Time next_plain_line_ = absl::InfinitePast();
};

void PauseOnInterrupt(const std::stop_token& stop, const Client& client, const std::string& id,
                      Display& display) {
  const sigset_t signals = StopSignals();
  const timespec period = absl::ToTimespec(absl::Milliseconds(20));
  while (!stop.stop_requested()) {
    if (sigtimedwait(&signals, nullptr, &period) <= 0) continue;
    display.Line("pausing; Ctrl-C again stops waiting for that", /*to_stdout=*/false);
    // From here on a signal ends the process, as usual.
    signal(SIGINT, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    const absl::Status status = client.Pause(id).status();
    if (!status.ok()) display.Line(status.message(), /*to_stdout=*/false);
    while (!stop.stop_requested()) nanosleep(&period, nullptr);
  }
}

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

void HoldInterrupts() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

absl::StatusOr<v1::Job> Follow(const Client& client, const std::string& id, Bookmark after,
                               bool keep_stdout) {
  Display display;
  const std::jthread interrupts(
      [&](const std::stop_token& stop) { PauseOnInterrupt(stop, client, id, display); });
  const std::jthread logs([&] {
    v1::StreamLogsRequest request;
    request.set_job(id);
    request.set_follow(true);
    request.set_after_line(after.log_line);
    const auto show = [&](const v1::StreamLogsResponse& batch) {
      for (const v1::LogLine& line : batch.lines()) {
        display.Line(absl::StrFormat("[%d] %s", line.worker(), line.text()), !keep_stdout);
      }
    };
    // Whatever ends this stream ends the watch too, which reports it.
    client.Logs(request, show).IgnoreError();
  });

  v1::WatchJobRequest request;
  request.set_job(id);
  request.set_after_event(after.event);
  return client.Watch(request, [&](const v1::WatchJobResponse& news) {
    for (const v1::Event& event : news.events()) {
      if (IsWorthALine(event)) display.Line(event.message(), /*to_stdout=*/false);
    }
    display.Update(news.job());
  });
}

}  // namespace ballast::cli
