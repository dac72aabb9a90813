#include "agent/launch.h"

#include <absl/strings/match.h>
#include <pwd.h>
#include <unistd.h>

#include <span>

#include "agent/job_folders.h"
#include "agent/script_launch.h"
#include "common/library_env.h"
#include "common/status.h"
#include "common/worker_env.h"
#include "workdir/archive.h"
#include "workdir/transfer.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// The job's workers on this node share one copy, which appears whole or not at all.
absl::Status FetchWorkdir(const Connection& coordinator, const std::string& digest,
                          const fs::path& folder, const fs::path& archive_file) {
  RETURN_IF_ERROR(MakeFolders(folder.parent_path()));
  ASSIGN_OR_RETURN(const Descriptor lock, LockFile(folder.parent_path() / "lock", LockMode::kWait));
  std::error_code error;
  if (fs::exists(folder, error)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string archive, DownloadWorkdir(coordinator, digest));
  RETURN_IF_ERROR(WriteFileAtomically(archive_file, archive));
  const fs::path draft = folder.parent_path() / "draft";
  fs::remove_all(draft, error);
  RETURN_IF_ERROR(MakeFolders(draft));
  RETURN_IF_ERROR(UnpackWorkdir(archive, draft));
  if (syncfs(lock.get()) != 0) return FileError("sync", draft);
  return rename(draft.c_str(), folder.c_str()) == 0 ? absl::OkStatus()
                                                    : FileError("create", folder);
}

void UseWorkdir(const v1::Assignment& assignment, const Host& host,
                GuardedProcess::Options& options) {
  const std::string& digest = assignment.workdir_digest();
  const fs::path folder = fs::absolute(host.state) / "work" /
                          AsFileName(assignment.key().job_id()) / AsFileName(digest.substr(0, 16));
  const fs::path archive = folder.string() + ".tar.gz";
  options.directory = folder;
  options.environment[kWorkdirArchiveVariable] = archive;
  options.preparations.emplace_back([&coordinator = host.coordinator, digest, folder, archive] {
    return Annotate(FetchWorkdir(coordinator, digest, folder, archive),
                    "cannot unpack the workdir");
  });
}

void AddLibraryVariables(Environment& environment) {
  using Variables = std::span<const LibraryVariable>;
  const bool gpu = environment[kDeviceVariable] == "gpu";
  for (const auto& [name, value, overrides] :
       gpu ? Variables(kGpuLibraryVariables) : Variables(kCpuLibraryVariables)) {
    if (overrides || !environment.contains(name)) environment[name] = value;
  }
}

// NCCL reads these files, but a variable would override them.
bool NcclFilesSet(std::string_view name, const Environment& environment) {
  std::vector<fs::path> files = {"/etc/nccl.conf"};
  if (environment.contains("NCCL_CONF_FILE")) {
    files.emplace_back(environment.at("NCCL_CONF_FILE"));
  } else if (environment.contains("HOME")) {
    files.push_back(fs::path(environment.at("HOME")) / ".nccl.conf");
  }
  return std::ranges::any_of(files, [&](const fs::path& file) {
    std::error_code error;
    return fs::is_regular_file(file, error) &&
           absl::StrContains("\n" + ReadFile(file, 1 << 20).value_or(""),
                             absl::StrCat("\n", name, "="));
  });
}

// NCCL, and a script's Gloo, take no address, and would each pick an interface of their own.
void ChooseInterface(const std::string& interface, bool is_script, Environment& environment) {
  if (interface.empty()) return;
  if (is_script) environment.try_emplace("GLOO_SOCKET_IFNAME", interface);
  constexpr char kName[] = "NCCL_SOCKET_IFNAME";
  if (environment[kDeviceVariable] != "gpu" || NcclFilesSet(kName, environment)) return;
  // Without the "=", eth1 would match eth10 too. NCCL would read an alias's ":1" as a port.
  environment.try_emplace(kName, "=" + interface.substr(0, interface.find(':')));
}

void ConnectWorker(const v1::Assignment& assignment, const Host& host,
                   GuardedProcess::Options& options) {
  Environment& environment = options.environment;
  const Transport& transport = host.coordinator.transport();
  environment[kServerVariable] = host.coordinator.address();
  environment[kCaFileVariable] = transport.ca_file;
  environment[kNoTlsVariable] = transport.no_tls ? "1" : "";
  // A coordinator of the first release has one token for all.
  options.secret = assignment.token().empty() ? host.coordinator.token() : assignment.token();
  environment[kTokenVariable] = options.secret;
  environment[kWorkerVariable] = absl::StrCat(assignment.key().worker());
  environment[kExitNoteVariable] = options.exit_note;
}

}  // namespace

GuardedProcess::Options PlanLaunch(const v1::Assignment& assignment, const Host& host) {
  const v1::WorkerKey& key = assignment.key();
  const std::string stem =
      host.state / "logs" / AsFileName(key.job_id()) / absl::StrCat("worker-", key.worker());
  GuardedProcess::Options options{
      .command = {assignment.command().begin(), assignment.command().end()},
      .environment = CurrentEnvironment(),
      .directory = assignment.directory(),
      .log = stem + ".log",
      .exit_note = stem + ".exit",
      .is_script = assignment.has_script()};
  std::vector<std::string> slots = {assignment.slot()};
  const v1::ScriptPlace& script = assignment.script();
  if (script.per_node()) slots.assign(script.node_slots().begin(), script.node_slots().end());
  for (const std::string& slot : slots) {
    options.slot_locks.push_back(host.state / absl::StrCat("slot-", AsFileName(slot), ".lock"));
  }

  Environment& environment = options.environment;
  environment.erase(kTokenVariable);
  environment.erase(kTokenFileVariable);
  environment.try_emplace("PYTHONUNBUFFERED", "1");
  // PyTorch asks for the name, and a container may run as a user who has none.
  if (getpwuid(getuid()) == nullptr) environment.try_emplace("USER", "ballast");
  for (const auto& [name, value] : assignment.env()) environment[name] = value;
  for (const auto& [name, value] : host.inventory.EnvironmentFor(assignment.slot())) {
    environment[name] = value;
  }
  std::string& path = environment["PATH"];
  absl::StrAppend(&path, path.empty() ? "" : ":", ProgramFolder().string());
  environment[kJobVariable] = key.job_id();
  environment[kNodeAddressVariable] = host.address;
  ChooseInterface(host.interface, assignment.has_script(), environment);
  if (!assignment.workdir_digest().empty()) {
    UseWorkdir(assignment, host, options);
  } else {
    options.spare_directory = host.state / "work" / AsFileName(key.job_id()) / "empty";
  }

  if (assignment.has_script()) {
    AddScriptEnvironment(assignment, stem + ".error.json", environment);
    options.check_store = [assignment, node = host.name, environment, file = stem + ".store"] {
      return CheckScriptStore(assignment, node, environment, file);
    };
  } else {
    // Or the order of a Python set would differ from worker to worker.
    environment.try_emplace("PYTHONHASHSEED", "0");
    AddLibraryVariables(environment);
    ConnectWorker(assignment, host, options);
  }
  return options;
}

}  // namespace ballast
