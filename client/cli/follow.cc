#include "client/cli/follow.h"

#include <thread>

#include "client/cli/display.h"
#include "common/daemon.h"

namespace ballast::cli {
namespace {

void PauseOnInterrupt(const std::stop_token& stop, const Client& client, const std::string& id,
                      Display& display) {
  const sigset_t signals = StopSignals();
  const timespec period = absl::ToTimespec(absl::Milliseconds(20));
  while (!stop.stop_requested()) {
    if (sigtimedwait(&signals, nullptr, &period) <= 0) continue;
    display.Remark("pausing; Ctrl-C again stops waiting for that");
    // From here on a signal ends the process, as usual.
    signal(SIGINT, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    const absl::Status status = client.Pause(id).status();
    if (!status.ok()) display.Remark(status.message());
    while (!stop.stop_requested()) nanosleep(&period, nullptr);
  }
}

}  // namespace

sigset_t BlockInterrupts() {
  const sigset_t signals = StopSignals();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  return before;
}

absl::StatusOr<v1::Job> Follow(const Client& client, const std::string& id, Bookmark after,
                               bool keep_stdout) {
  Display display(keep_stdout);
  const std::jthread interrupts(
      [&](const std::stop_token& stop) { PauseOnInterrupt(stop, client, id, display); });
  const std::jthread logs([&] {
    v1::StreamLogsRequest request;
    request.set_job(id);
    request.set_follow(true);
    request.set_after_line(after.log_line);
    const auto show = [&](const v1::StreamLogsResponse& batch) {
      for (const v1::LogLine& line : batch.lines()) display.Output(line);
    };
    // Whatever ends this stream ends the watch too, which reports it.
    client.Logs(request, show).IgnoreError();
  });

  v1::WatchJobRequest request;
  request.set_job(id);
  request.set_after_event(after.event);
  return client.Watch(request, [&](const v1::WatchJobResponse& news) {
    for (const v1::Event& event : news.events()) display.Show(event);
    display.Update(news.job());
  });
}

}  // namespace ballast::cli
