#include "worker/runtime/worker_runtime.h"

#include <absl/strings/str_format.h>
#include <sys/statvfs.h>

#include <filesystem>
#include <fstream>

#include "checkpoint/checksum.h"
#include "common/get_env.h"
#include "common/proto.h"
#include "common/text.h"
#include "common/uri.h"
#include "common/version.h"
#include "common/worker_env.h"
#include "spec/defaults.h"
#include "worker/runtime/checkpointer.h"
#include "worker/runtime/convert.h"
#include "worker/runtime/local_coordinator.h"
#include "worker/runtime/store_check.h"
#include "worker/runtime/unrecorded.h"
#include "worker/runtime/weights_file.h"

namespace ballast {
namespace {

constexpr int64_t kSmallSharedMemory = 256 << 20;
// So that a report, which repeats them in the job's progress, fits in a message.
constexpr int64_t kMostPointBytes = 2 << 20;

// A rebuilt program may compute something else.
std::string ExecutableChecksum() {
  std::ifstream file("/proc/self/exe", std::ios::binary);
  std::string checksums;
  std::string piece(1 << 20, '\0');
  while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
    checksums += Checksum(std::string_view(piece).substr(0, file.gcount()));
  }
  return Checksum(checksums).substr(0, 8);
}

// A container gets 64 MiB unless it asks, and NCCL then fails without saying why.
void WarnOfSmallSharedMemory(CoordinatorClient& coordinator, int rank) {
  struct statvfs info{};
  if (statvfs("/dev/shm", &info) != 0) return;
  const auto bytes = static_cast<int64_t>(info.f_blocks * info.f_frsize);
  if (bytes == 0 || bytes > kSmallSharedMemory) return;
  coordinator.Notify(
      v1::EVENT_KIND_WARNING,
      absl::StrFormat("/dev/shm has only %s where rank %d runs. NCCL needs about 1 GiB; in a "
                      "container, set --shm-size or mount a memory volume there",
                      HumanBytes(bytes), rank));
}

// An older coordinator does not say, and then each worker counts as a node.
std::vector<int> NodesOf(const v1::Generation& generation) {
  std::vector<int> nodes;
  for (int node = 0; std::ssize(nodes) < generation.members_size(); ++node) {
    nodes.insert(nodes.end(), generation.node_sizes().empty() ? 1 : generation.node_sizes(node),
                 node);
  }
  return nodes;
}

class CoordinatorRendezvous final : public Rendezvous {
 public:
  CoordinatorRendezvous(const CoordinatorClient& coordinator, const Membership& membership)
      : coordinator_(coordinator),
        generation_(membership.generation.number()),
        cancellation_(membership.cancellation) {}

  void Set(const std::string& key, const std::string& value) override {
    v1::RendezvousRequest request;
    request.set_set(value);
    Call(key, request);
  }

  std::optional<std::string> Get(const std::string& key, bool wait) override {
    v1::RendezvousRequest request;
    request.set_get_waiting(wait);
    const v1::RendezvousResponse response = Call(key, request);
    return response.has_value() ? std::optional(response.value()) : std::nullopt;
  }

  int64_t Add(const std::string& key, int64_t amount) override {
    v1::RendezvousRequest request;
    request.set_add(amount);
    return std::stoll(Call(key, request).value());
  }

 private:
  v1::RendezvousResponse Call(const std::string& key, v1::RendezvousRequest request) const {
    request.set_generation(generation_);
    request.set_name(key);
    cancellation_->ThrowIfCancelled();
    absl::StatusOr<v1::RendezvousResponse> response = coordinator_.Rendezvous(request);
    // The keys do not survive the coordinator, so a retry would find none.
    if (!response.ok()) throw GroupBroken(std::string(response.status().message()));
    return *std::move(response);
  }

  const CoordinatorClient& coordinator_;
  int64_t generation_;
  std::shared_ptr<Cancellation> cancellation_;
};

class WorkerRuntime final : public Runtime {
 public:
  WorkerRuntime(const std::shared_ptr<CoordinatorStub>& stub, v1::WorkerKey key,
                std::function<Vitals()> vitals)
      : local_(dynamic_cast<const LocalCoordinator*>(stub.get())),
        coordinator_({stub, std::move(key), [vitals = std::move(vitals)](v1::WorkerStatus& status) {
                        const Vitals now = vitals();
                        status.set_memory_bytes(now.memory_bytes);
                        status.set_peak_memory_bytes(now.peak_memory_bytes);
                        status.set_wants_to_leave(now.wants_to_leave);
                      }}) {}

  int worker() const override { return coordinator_.worker(); }

  JobInfo Join(const ProgramInfo& program) override {
    v1::JobSpec supplied;
    if (!supplied.ParseFromString(program.spec))
      throw PermanentError("the program gave no JobSpec");
    platform_ = absl::StrCat(program.platform, ", Ballast ", kVersion);
    if (!program.interpreted) absl::StrAppend(&platform_, ", program ", ExecutableChecksum());
    v1::JoinRequest request;
    *request.mutable_training() = supplied.training();
    *request.mutable_checkpoint() = supplied.checkpoint();
    request.set_platform(platform_);
    request.set_release(kVersion);
    request.set_outlives_training(program.outlives_training);
    absl::StatusOr<v1::JoinResponse> job = coordinator_.Join(request);
    if (!job.ok()) throw PermanentError(std::string(job.status().message()));
    job_ = *std::move(job);
    *job_.mutable_witness() = CheckStoreIsShared(coordinator_, request, job_);
    return {
        .settings = ToSettings(job_.spec().training()),
        .startup_seconds = absl::ToDoubleSeconds(StartupTimeout(job_.spec())),
        .step_seconds = absl::ToDoubleSeconds(StepTimeout(job_.spec())),
        .address = GetEnv(kNodeAddressVariable, "127.0.0.1"),
        .first_worker = job_.has_oldest_worker() ? job_.oldest_worker() : job_.witness().worker(),
        .platform = platform_};
  }

  std::unique_ptr<Checkpoints> Start(TrainingState& state, Peers& peers) override {
    auto checkpoints =
        std::make_unique<Checkpointer>(coordinator_, membership_, state, peers, job_, platform_);
    coordinator_.UpdateStatus([](v1::WorkerStatus& status) { status.set_ready(true); });
    return checkpoints;
  }

  Generation EnterNextGeneration() override {
    membership_ = coordinator_.EnterNextGeneration();
    if (!settled_ && membership_.size() > 1)
      WarnOfSmallSharedMemory(coordinator_, membership_.rank);
    const v1::Generation& generation = membership_.generation;
    std::vector<int> handing_over;
    for (int rank = 0; rank < membership_.size(); ++rank) {
      if (Contains(generation.handing_over(), generation.members(rank)))
        handing_over.push_back(rank);
    }
    return {.members = {generation.members().begin(), generation.members().end()},
            .nodes = NodesOf(generation),
            .rank = membership_.rank,
            .suspended = generation.hold(),
            .handing_over = std::move(handing_over),
            .pause_at_step = generation.has_pause_at_step()
                                 ? std::optional(generation.pause_at_step())
                                 : std::nullopt,
            .settings = ToSettings(generation.training()),
            .cancellation = membership_.cancellation};
  }

  std::shared_ptr<Rendezvous> OpenRendezvous() override {
    return std::make_shared<CoordinatorRendezvous>(coordinator_, membership_);
  }

  std::unique_ptr<WeightsFile> OpenInitFrom() override {
    const v1::Training& training = membership_.generation.training();
    if (!training.has_init_from()) return nullptr;
    WeightsSource source = FromProto(training.init_from());
    // With a workdir, a relative path names a file that travelled with the code, if there is one.
    std::error_code ignored;
    if (!std::filesystem::exists(source.path, ignored)) {
      source.path = ResolveUri(source.path, job_.directory());
    }
    coordinator_.SetActivity("reading init_from", StartupTimeout(job_.spec()));
    return OpenWeightsFile(source);
  }

  void ReportSettled() override {
    settled_ = true;
    coordinator_.FlushPoints();  // It may have ended a step while the leader waited to join.
    coordinator_.UpdateStatus([this](v1::WorkerStatus& status) {
      status.set_settled_generation(membership_.generation.number());
    });
  }

  void ReportBroken(BreakKind kind, const std::string& cause) override {
    membership_.cancellation->Cancel(cause);
    coordinator_.UpdateStatus([&](v1::WorkerStatus& status) {
      status.set_broken_generation(membership_.generation.number());
      status.set_break_kind(ToProto(kind));
      status.set_break_cause(ValidUtf8(cause.substr(0, 1000)));
    });
  }

  void ReportFewestWorkers(int workers) override {
    coordinator_.UpdateStatus(
        [&](v1::WorkerStatus& status) { status.set_fewest_workers(workers); });
  }

  bool Superseded() override { return coordinator_.Superseded(); }

  void SetActivity(std::string activity, double seconds) override {
    coordinator_.SetActivity(std::move(activity), absl::Seconds(seconds));
  }

  void Notify(EventKind kind, const std::string& message) override {
    coordinator_.Notify(ToProto(kind), message);
  }

  void Record(const JobProgress& progress, const Metrics& values,
              const std::optional<StepRecord>& step) override {
    v1::Point point;
    point.set_step(progress.step);
    *point.mutable_time() = ToTimestamp(absl::Now());
    point.set_workers(membership_.size());
    CopyMetrics(values, *point.mutable_values());
    if (step) {
      *point.mutable_seconds() = ToProto(step->time);
      point.set_audited(step->audited);
      if (step->fingerprint) point.set_fingerprint(absl::StrFormat("%016x", *step->fingerprint));
      CompareWithParent(point);
    }
    if (point.ByteSizeLong() > kMostPointBytes) {
      throw PermanentError(absl::StrFormat("the %d metrics of step %d pass the limit of %s",
                                           values.size(), progress.step,
                                           HumanBytes(kMostPointBytes)));
    }
    coordinator_.Record(point, ToProto(progress));
  }

  void Rewind(const JobProgress& progress) override { coordinator_.Rewind(ToProto(progress)); }

  bool KeepsSameBits() const override { return coordinator_.same_bits_ended_by().empty(); }

  void RollBack(const Rollback& rollback) override {
    coordinator_.RollBack(ToProto(rollback), rollback.message, [this](const v1::Notice& notice) {
      LeaveRollback(notice, membership_.generation, job_.checkpoint_folder());
    });
  }

  void Close() override { coordinator_.Close(); }

  std::string LocalFailure() const override { return local_ != nullptr ? local_->failure() : ""; }

 private:
  void CompareWithParent(const v1::Point& point) {
    const v1::Parent& parent = membership_.generation.parent();
    if (point.step() != parent.step() || parent.fingerprint().empty() ||
        point.fingerprint() == parent.fingerprint()) {
      return;
    }
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED,
                        absl::StrFormat("the fork reached step %d with other bits than its parent "
                                        "did. `ballast diff` shows where they part",
                                        parent.step()));
  }

  const LocalCoordinator* local_;
  CoordinatorClient coordinator_;
  v1::JoinResponse job_;
  std::string platform_;
  Membership membership_;
  bool settled_ = false;
};

}  // namespace

std::unique_ptr<Runtime> NewWorkerRuntime(const std::shared_ptr<CoordinatorStub>& stub,
                                          v1::WorkerKey key, std::function<Vitals()> vitals) {
  return std::make_unique<WorkerRuntime>(stub, std::move(key), std::move(vitals));
}

}  // namespace ballast
