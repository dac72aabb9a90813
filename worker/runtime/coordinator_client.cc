#include "worker/runtime/coordinator_client.h"

#include <unistd.h>

#include <iostream>

#include "common/proto.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

constexpr absl::Duration kHeartbeatPeriod = absl::Milliseconds(250);
constexpr absl::Duration kRetryPeriod = absl::Milliseconds(100);
// For a worker that has been asked to leave, which will be killed if it takes long.
constexpr absl::Duration kLeaversPatience = absl::Seconds(3);
constexpr absl::Duration kUsualAnswerTime = absl::Seconds(1);
constexpr size_t kLongestNotice = 4000;

}  // namespace

CoordinatorClient::CoordinatorClient(Options options)
    : options_(std::move(options)),
      poller_(&CoordinatorClient::PollUntilClosed, this),
      reporter_(&CoordinatorClient::ReportUntilClosed, this) {}

CoordinatorClient::~CoordinatorClient() { Close(); }

void CoordinatorClient::Close() {
  {
    const absl::MutexLock lock(mutex_);
    outbox_.Flush();
    closed_ = has_news_ = true;
  }
  if (reporter_.joinable()) reporter_.join();
}

void CoordinatorClient::NoteOutcome(const absl::Status& status) {
  if (status.ok()) last_contact_ = absl::Now();
  dismissed_ = dismissed_ || absl::IsAborted(status);
  std::erase_if(cancellations_, [this](const auto& entry) {
    const std::shared_ptr<Cancellation> cancellation = entry.second.lock();
    if (cancellation != nullptr && (dismissed_ || entry.first <= directive_.broken_through())) {
      cancellation->Cancel("the coordinator has ended the generation");
    }
    return cancellation == nullptr;
  });
}

void CoordinatorClient::ThrowIfAlone(bool stuck) const {
  if (dismissed_) throw Dismissed();
  const absl::Duration silence = absl::Now() - last_contact_;
  if ((stuck && silence > patience_) ||
      (silence > kLeaversPatience && CurrentStatus().wants_to_leave())) {
    throw Orphaned("it could not reach the coordinator for " + HumanDuration(silence));
  }
}

template <typename Predicate>
bool CoordinatorClient::Await(Predicate done, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  const auto over = [&] { return dismissed_ || done(); };
  do {
    mutex_.AwaitWithDeadline(absl::Condition(&over),
                             std::min(deadline, absl::Now() + kRetryPeriod));
    ThrowIfAlone(/*stuck=*/true);
  } while (!done() && absl::Now() < deadline);
  return done();
}

absl::StatusOr<v1::JoinResponse> CoordinatorClient::Join(v1::JoinRequest request) {
  *request.mutable_key() = options_.key;
  while (true) {
    absl::StatusOr<v1::JoinResponse> response = options_.stub->Join(request);
    const absl::MutexLock lock(mutex_);
    NoteOutcome(response.status());
    if (response.ok()) patience_ = absl::Seconds(response->coordinator_patience_seconds());
    if (!dismissed_ && !IsTransient(response.status())) return response;
    Await([] { return false; }, kRetryPeriod);
  }
}

Membership CoordinatorClient::EnterNextGeneration() {
  const absl::MutexLock lock(mutex_);
  const auto is_next = [&] {
    const v1::Generation& offered = directive_.generation();
    if (offered.number() <= status_.generation()) return false;
    // One that has been a member is never left out and then taken back.
    if (!Contains(offered.members(), worker())) return status_.generation() > 0;
    return offered.number() > directive_.broken_through();
  };
  Await(is_next, absl::InfiniteDuration());
  const auto& members = directive_.generation().members();
  if (!Contains(members, worker())) throw Dismissed();
  Membership membership{directive_.generation(),
                        static_cast<int>(std::ranges::find(members, worker()) - members.begin()),
                        std::make_shared<Cancellation>()};
  cancellations_[membership.generation.number()] = membership.cancellation;
  status_.set_generation(membership.generation.number());
  for (const std::string& reason : membership.generation.same_bits_ended_by()) {
    if (!Contains(same_bits_ended_by_, reason)) same_bits_ended_by_.push_back(reason);
  }
  outbox_.set_leader(membership.rank == 0);
  outbox_.Flush();
  return membership;
}

bool CoordinatorClient::AwaitNews(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  return Await(
      [this] {
        return directive_.generation().number() > status_.generation() ||
               directive_.broken_through() >= status_.generation();
      },
      timeout);
}

bool CoordinatorClient::Superseded() {
  const absl::MutexLock lock(mutex_);
  ThrowIfAlone(/*stuck=*/false);
  return directive_.generation().number() > status_.generation();
}

void CoordinatorClient::SetActivity(std::string activity, absl::Duration allowance) {
  const absl::MutexLock lock(mutex_);
  status_.set_activity(std::move(activity));
  activity_start_ = Cancellation::Clock::now();
  allowance_ = allowance;
}

void CoordinatorClient::UpdateStatus(const std::function<void(v1::WorkerStatus&)>& update) {
  const absl::MutexLock lock(mutex_);
  update(status_);
  has_news_ = true;
}

void CoordinatorClient::Notify(v1::EventKind kind, const std::string& message, v1::Notice notice) {
  notice.set_kind(kind);
  notice.set_message(ValidUtf8(message.substr(0, kLongestNotice)));
  const absl::MutexLock lock(mutex_);
  if (kind == v1::EVENT_KIND_SAME_BITS_ENDED) {
    if (Contains(same_bits_ended_by_, notice.message())) return;
    same_bits_ended_by_.push_back(notice.message());
  }
  outbox_.Add(std::move(notice));
  has_news_ = true;
}

std::vector<std::string> CoordinatorClient::same_bits_ended_by() const {
  const absl::MutexLock lock(mutex_);
  return same_bits_ended_by_;
}

void CoordinatorClient::Record(const v1::Point& point, std::optional<v1::Standing> progress) {
  const absl::MutexLock lock(mutex_);
  outbox_.Add(point);
  if (!progress) return;
  status_.set_step(progress->step());
  outbox_.set_progress(*std::move(progress));
}

void CoordinatorClient::FlushPoints() {
  const absl::MutexLock lock(mutex_);
  outbox_.Flush();
}

void CoordinatorClient::CopyUnsent(v1::Manifest& manifest) const {
  const absl::MutexLock lock(mutex_);
  outbox_.CopyUnsent(manifest);
}

void CoordinatorClient::Rewind(v1::Standing progress) {
  const absl::MutexLock lock(mutex_);
  // Those were damaged, and the job has forgotten them.
  std::erase_if(accepted_,
                [&](const auto& each) { return each.checkpoint().step() > progress.step(); });
  outbox_.Rewind(std::move(progress));
  has_news_ = true;
  Await([this] { return !outbox_.urgent(); }, absl::InfiniteDuration());
}

void CoordinatorClient::RollBack(const v1::Rollback& rollback, const std::string& cause,
                                 const std::function<void(const v1::Notice&)>& if_undelivered) {
  SetActivity("waiting for the job to go back", absl::InfiniteDuration());
  v1::Notice notice;
  *notice.mutable_rollback() = rollback;
  notice.set_message(ValidUtf8(cause));
  const auto await = [&](const auto& done) {
    const auto within = [&](absl::Duration timeout) {
      const absl::MutexLock lock(mutex_);
      return Await(done, timeout);
    };
    if (within(kUsualAnswerTime)) return;
    if (if_undelivered) if_undelivered(notice);
    within(absl::InfiniteDuration());
  };
  try {
    // Those may be of good checkpoints, which the coordinator would not adopt afterwards.
    await([this] { return commits_.empty(); });
    Notify(v1::EVENT_KIND_ROLLBACK, cause, notice);
    await([] { return false; });
  } catch (const Orphaned&) {
    if (if_undelivered) if_undelivered(notice);
    std::cerr << "error: " + cause + ", and the coordinator cannot be reached\n";
    _exit(1);
  } catch (const Dismissed&) {  // NOLINT(bugprone-empty-catch): it is what was awaited.
  }
  _exit(0);
}

void CoordinatorClient::Commit(v1::CommitCheckpointRequest request, OnAccepted on_accepted) {
  *request.mutable_key() = options_.key;
  const absl::MutexLock lock(mutex_);
  commits_.emplace_back(std::move(request), std::move(on_accepted));
  outbox_.Flush();
  has_news_ = true;
}

absl::StatusOr<v1::RendezvousResponse> CoordinatorClient::Rendezvous(
    v1::RendezvousRequest request) const {
  *request.mutable_key() = options_.key;
  return options_.stub->Rendezvous(request);
}

void CoordinatorClient::PollUntilClosed() {
  v1::PollDirectiveRequest request;
  *request.mutable_key() = options_.key;
  while (true) {
    const auto response = options_.stub->Poll(request);
    const absl::MutexLock lock(mutex_);
    if (response.ok()) directive_ = *response;
    NoteOutcome(response.status());
    if (!response.ok()) mutex_.AwaitWithTimeout(absl::Condition(&closed_), kRetryPeriod);
    if (closed_ || dismissed_) return;
    request.set_known_generation(directive_.generation().number());
    request.set_known_broken_through(directive_.broken_through());
  }
}

// Each turn is a heartbeat, with at most a batch of points and one commit behind it.
void CoordinatorClient::ReportUntilClosed() {
  absl::Status status;
  for (bool closing = false; !closing || status.ok();) {
    {
      const absl::MutexLock lock(mutex_);
      if (closing && !has_news_) return;
      mutex_.AwaitWithTimeout(absl::Condition(&has_news_), kHeartbeatPeriod);
      has_news_ = false;
      if (dismissed_) return;
      closing = closed_;
    }
    // In case the points were why the last one failed.
    status = Report(/*with_points=*/status.ok() || closing);
    if (status.ok()) status = SendNextCommit();
    const absl::MutexLock lock(mutex_);
    NoteOutcome(status);
    if (status.ok() && (outbox_.urgent() || !commits_.empty())) has_news_ = true;
  }
}

v1::WorkerStatus CoordinatorClient::CurrentStatus() const {
  v1::WorkerStatus status = status_;
  Cancellation::Clock::time_point progress = activity_start_;
  const auto current = cancellations_.find(status_.generation());
  if (const auto cancellation =
          current == cancellations_.end() ? nullptr : current->second.lock()) {
    // Time spent waiting for a slow peer is not held against this worker afterwards.
    const Cancellation::Waits waits = cancellation->waits();
    status.set_waiting_for_peers(waits.waiting);
    progress = std::max(progress, waits.last_end);
  }
  status.set_stalled(absl::FromChrono(Cancellation::Clock::now() - progress) > allowance_);
  options_.add_to_status(status);
  return status;
}

absl::Status CoordinatorClient::Report(bool with_points) {
  v1::ReportWorkerRequest report;
  *report.mutable_key() = options_.key;
  {
    const absl::MutexLock lock(mutex_);
    *report.mutable_status() = CurrentStatus();
    outbox_.Fill(report, with_points);
  }
  ASSIGN_OR_RETURN(const auto response, options_.stub->Report(report));
  const absl::MutexLock lock(mutex_);
  outbox_.Acknowledge(report, response);
  return absl::OkStatus();
}

absl::Status CoordinatorClient::SendNextCommit() {
  std::pair<v1::CommitCheckpointRequest, OnAccepted> commit;
  {
    const absl::MutexLock lock(mutex_);
    if (commits_.empty() || outbox_.urgent()) return absl::OkStatus();
    commit = commits_.front();
    commit.first.set_previous_step(accepted_.empty() ? 0 : accepted_.back().checkpoint().step());
  }
  const auto response = options_.stub->Commit(commit.first);
  if (absl::IsOutOfRange(response.status())) {
    const absl::MutexLock lock(mutex_);
    for (; !accepted_.empty(); accepted_.pop_back())
      commits_.emplace_front(accepted_.back(), nullptr);
    return absl::OkStatus();
  }
  // A departing worker may not commit. The members that stay will.
  if (!response.ok() && !absl::IsFailedPrecondition(response.status())) return response.status();
  if (response.ok() && commit.second) commit.second(*response);
  const absl::MutexLock lock(mutex_);
  commits_.pop_front();
  if (!response.ok()) return absl::OkStatus();
  commit.first.clear_parked();
  commit.first.clear_finished();
  accepted_.push_back(std::move(commit.first));
  std::erase_if(accepted_, [&](const v1::CommitCheckpointRequest& each) {
    return !Contains(response->keep(), each.checkpoint().uri());
  });
  return absl::OkStatus();
}

}  // namespace ballast
