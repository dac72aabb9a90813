#include "server/launch/run_coordinator.h"

#include "common/address.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"
#include "spec/validate.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// The lease's spec, with what the user has left to the launch.
v1::JobSpec SpecToRun(const RunState& state, const std::string& uri) {
  v1::JobSpec spec = state.lease().spec();
  if (!spec.has_workers()) spec.mutable_workers()->set_max(kMaxReplicas);
  if (!state.has_job()) {
    v1::JobSpec named = spec;
    named.set_name(ValidUtf8(fs::path(uri).filename().string()));
    return spec.name().empty() && ValidateSpec(named).ok() ? named : spec;
  }
  const v1::JobSpec& before = state.job().spec();
  spec.set_name(before.name());
  // The coordinator may have added to the training, as when it turns sharding on.
  if (CanonicalBytes(spec.training()) == CanonicalBytes(state.attempt_spec().training())) {
    *spec.mutable_training() = before.training();
  } else if (spec.training().skip_steps().empty() &&
             state.attempt_spec().training().skip_steps().empty()) {
    *spec.mutable_training()->mutable_skip_steps() = before.training().skip_steps();
  }
  // It applied to the first start only.
  if (before.training().has_init_from() && !spec.training().has_init_from() &&
      !state.job().checkpoints().empty()) {
    *spec.mutable_training()->mutable_init_from() = before.training().init_from();
  }
  return spec;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunCoordinator>> RunCoordinator::TakeOver(const Options& options,
                                                                         const RunEntry& newest) {
  std::unique_ptr<RunCoordinator> self(new RunCoordinator(options));
  const fs::path& folder = self->folder_;
  RETURN_IF_ERROR(MakeFolders(folder));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "signing-key", options.secrets.signing_key(), 0600));

  Lease lease = options.lease;
  lease.clear_address();
  absl::StatusOr<std::unique_ptr<RunWriter>> writer =
      RunWriter::Claim(options.directory, newest, lease);
  if (absl::IsAborted(writer.status())) return writer.status();
  if (!writer.ok()) return absl::UnavailableError(writer.status().message());
  self->writer_ = *std::move(writer);

  const std::string& uri = self->uri_;
  ASSIGN_OR_RETURN(
      self->coordinator_,
      Coordinator::Start({.database = folder / "ballast.db",
                          .tensorboard = (IsS3(uri) ? folder : fs::path(uri)) / "tensorboard",
                          .cluster = {.store = uri + "/checkpoints",
                                      .heartbeat_timeout = absl::Seconds(lease.timeout_seconds()),
                                      .worker_patience = options.worker_patience},
                          .replicator = self->writer_.get()}));
  ASSIGN_OR_RETURN(Keyring keyring,
                   Keyring::Open(*self->coordinator_, {.admin_secret = options.secrets.token(),
                                                       .signing_key = folder / "signing-key"}));
  self->authorizer_ = std::make_unique<Authorizer>(std::move(keyring), kMaxReplicas);
  ASSIGN_OR_RETURN(self->api_, ApiServer::Start(*self->coordinator_, *self->authorizer_,
                                                {.listen = JoinHostPort(options.lease.address(), 0),
                                                 .certificate = options.secrets.certificate(),
                                                 .private_key = options.secrets.private_key()}));
  // If this fails, the writer says so next.
  self->writer_->SetAddress(self->api_->address()).IgnoreError();
  return self;
}

RunCoordinator::~RunCoordinator() {
  // First, so that nothing is acknowledged after it. If it fails, the lease runs out.
  if (writer_ != nullptr) writer_->Release().IgnoreError();
  api_.reset();
  coordinator_.reset();
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

std::vector<int> RunCoordinator::SlotsByNode() const {
  return coordinator_->Read([](const Cluster& cluster) {
    std::vector<int> counts;
    for (const auto& [name, node] : cluster.nodes()) {
      if (node.node().state() != v1::NODE_STATE_READY || cluster.heartbeat(name) == nullptr)
        continue;
      const auto& slots = node.node().slots();
      const auto gpus = std::ranges::count(slots, v1::DEVICE_GPU, &v1::Slot::device);
      counts.push_back(gpus > 0 ? static_cast<int>(gpus) : slots.size());
    }
    return counts;
  });
}

absl::StatusOr<std::vector<std::string>> RunCoordinator::StartJob(const RunState& state,
                                                                  int slots) {
  ClusterEvent event;
  if (state.has_job()) {
    auto& resume = event.emplace<v1::ResumeJobRequest>();
    resume.set_job(state.job().id());
    *resume.mutable_spec() = SpecToRun(state, uri_);
  } else {
    auto& submit = event.emplace<Submit>();
    submit.id = "j" + RandomHex(9);
    *submit.request.mutable_spec() = SpecToRun(state, uri_);
    std::error_code ignored;
    submit.request.set_directory(ValidUtf8(fs::current_path(ignored).string()));
    if (!state.lease().spec().has_workers()) submit.slots = std::clamp(slots, 1, kMaxReplicas);
  }
  ASSIGN_OR_RETURN(Change change, coordinator_->Process(event));
  return std::move(change.notes);
}

absl::Status RunCoordinator::PauseJob(const std::string& id) {
  v1::PauseJobRequest request;
  request.set_job(id);
  return coordinator_->Process(request).status();
}

}  // namespace ballast
