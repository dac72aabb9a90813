#include "server/launch/run_node.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "agent/own_address.h"
#include "checkpoint/checksum.h"
#include "common/address.h"
#include "common/contains.h"
#include "common/get_env.h"
#include "common/status.h"
#include "common/text.h"
#include "common/worker_env.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr char kVisibleDevices[] = "CUDA_VISIBLE_DEVICES";

// They give this process's rank, and a framework in a worker would take that for its own.
constexpr std::array<std::string_view, 9> kRankVariables = {
    "RANK",         "LOCAL_RANK",   "WORLD_SIZE",   "SLURM_PROCID",         "SLURM_LOCALID",
    "SLURM_NODEID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"};

void PrepareEnvironmentForWorkers() {
  for (const auto& [name, value] : CurrentEnvironment()) {
    if (Contains(kRankVariables, name) || name.starts_with("PMI_") || name.starts_with("PMIX_") ||
        name.starts_with("OMPI_COMM_WORLD_")) {
      unsetenv(name.c_str());
    }
  }
  setenv(kIgnoreUserSignalsVariable, "1", /*overwrite=*/1);
}

// Its name can be guessed, so another user may have made it first.
absl::StatusOr<fs::path> OwnTemporaryFolder() {
  fs::path folder =
      fs::absolute(GetEnv("TMPDIR", "/tmp")) / absl::StrCat("ballast-launch-", geteuid());
  RETURN_IF_ERROR(MakeFolders(folder, 0700));
  struct stat info{};
  if (lstat(folder.c_str(), &info) != 0) return FileError("read", folder);
  if (S_ISDIR(info.st_mode) && info.st_uid == geteuid() && (info.st_mode & 077) == 0) return folder;
  return absl::PermissionDeniedError(folder.string() + " is not yours alone. Set $TMPDIR");
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunNode>> RunNode::Start(const RunDirectory& directory,
                                                        const RunSecrets& secrets,
                                                        Options options) {
  PrepareEnvironmentForWorkers();
  std::unique_ptr<RunNode> self(new RunNode(std::move(options)));
  ASSIGN_OR_RETURN(self->address_, GuessOwnAddress(self->options_.interface));
  RETURN_IF_ERROR(self->TakeName(directory));
  ASSIGN_OR_RETURN(std::unique_ptr<Inventory> inventory, self->DiscoverSlots());
  const fs::path certificate = self->scratch_ / "ca.crt";
  RETURN_IF_ERROR(WriteFileAtomically(certificate, secrets.certificate()));
  ASSIGN_OR_RETURN(self->forwarder_, PortForwarder::Start());
  self->connection_ = std::make_unique<Connection>(self->forwarder_->address(), secrets.token(),
                                                   Transport{.ca_file = certificate});
  self->StartAgent(std::move(inventory));
  return self;
}

RunNode::~RunNode() {
  agent_.reset();
  std::error_code ignored;
  if (scratch_lock_) fs::remove_all(scratch_, ignored);
}

// The host's name stays the same from launch to launch, and with it any slot that an audit has
// withdrawn. A second launch of the run on one host adds a number.
absl::Status RunNode::TakeName(const RunDirectory& directory) {
  ASSIGN_OR_RETURN(const fs::path parent, OwnTemporaryFolder());
  const bool has_name = options_.slurm && !options_.slurm->node.empty();
  const std::string host = has_name ? options_.slurm->node : HostName();
  for (int count = 1; !scratch_lock_; ++count) {
    name_ = count == 1 ? host : absl::StrCat(host, "-", count);
    scratch_ =
        parent / absl::StrCat(AsFileName(name_), "-", Checksum(directory.uri()).substr(0, 12));
    absl::StatusOr<Descriptor> lock = LockFile(scratch_.string() + ".lock", LockMode::kTry);
    if (absl::IsUnavailable(lock.status())) continue;
    ASSIGN_OR_RETURN(scratch_lock_, std::move(lock));
  }
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);  // A launch that was killed has left it.
  return MakeFolders(scratch_, 0700);
}

absl::StatusOr<std::unique_ptr<Inventory>> RunNode::DiscoverSlots() {
  const std::optional<SlurmJob>& slurm = options_.slurm;
  // Slurm sets that variable, unless the job has no GPU or the site has turned it off.
  const bool unlisted = slurm && std::getenv(kVisibleDevices) == nullptr;
  ASSIGN_OR_RETURN(std::unique_ptr<Inventory> found,
                   Inventory::Discover(0, unlisted ? slurm->gpus : 0));
  if (unlisted && found->gpu_count() > slurm->gpus) {
    setenv(kVisibleDevices, slurm->gpu_indexes.c_str(), /*overwrite=*/1);
    ASSIGN_OR_RETURN(found, Inventory::Discover(0));
    if (slurm->gpu_indexes.empty()) {
      options_.say(absl::StrCat("Slurm has given the job none of the GPUs of ", name_,
                                ". Ask for them with --gpus-per-node"));
    }
  }
  const int cpu_slots = options_.cpu_slots.value_or(found->gpu_count() > 0 ? 0 : 1);
  slots_ = found->gpu_count() > 0 ? found->gpu_count() : cpu_slots;
  found->set_cpu_slots(cpu_slots);
  return found;
}

void RunNode::StartAgent(std::unique_ptr<Inventory> inventory) {
  v1::Node node;
  node.set_name(name_);
  node.set_address(address_);
  const bool alone = IsLocal(JoinHostPort(address_, 0));
  Agent::Options options{.node = node,
                         .state = scratch_ / AsFileName(name_),
                         .interface = alone ? "" : InterfaceWithAddress(address_).value_or(""),
                         .use_own_directory = true,
                         .on_output = options_.on_output};
  const absl::MutexLock lock(mutex_);
  agent_.reset();
  agent_ = std::make_unique<Agent>(*connection_, std::move(inventory), std::move(options));
  if (draining_) agent_->Drain();
}

void RunNode::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_ = true;
  agent_->Drain();
}

bool RunNode::draining() const {
  const absl::MutexLock lock(mutex_);
  return draining_;
}

absl::Status RunNode::CheckAgent() {
  absl::Status status = agent_->status();
  if (!absl::IsAborted(status)) return status;
  // Containers may share a host's name, and not its temporary folder.
  name_ += "-" + RandomHex(4);
  options_.say("another node has this one's name, so it is now " + name_);
  ASSIGN_OR_RETURN(std::unique_ptr<Inventory> inventory, DiscoverSlots());
  StartAgent(std::move(inventory));
  return absl::OkStatus();
}

}  // namespace ballast
