#include "agent/script_launch.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "common/status.h"
#include "common/uri.h"
#include "common/worker_env.h"

namespace ballast {

absl::StatusOr<ReservedPort> ReservePort() {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int yes = 1;
  if (bind(socket.get(), generic, size) != 0 || getsockname(socket.get(), generic, &size) != 0 ||
      setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0) {
    return absl::ErrnoToStatus(errno, "cannot find a free port");
  }
  return ReservedPort{std::move(socket), ntohs(address.sin_port)};
}

namespace {

constexpr absl::Duration kStoreCheckTimeout = absl::Minutes(1);

bool SkipsStoreCheck(const Environment& environment) {
  const auto found = environment.find(kSkipStoreCheckVariable);
  return found != environment.end() && found->second == "1";
}

}  // namespace

bool LeavesStoreProbe(const v1::ScriptPlace& place, const Environment& environment) {
  return place.rank() == 0 && place.probe_node().empty() && !SkipsStoreCheck(environment);
}

absl::Status CheckScriptStore(const v1::Assignment& assignment, const std::string& node,
                              const Environment& environment,
                              const std::filesystem::path& scratch) {
  const v1::ScriptPlace& place = assignment.script();
  const std::string& folder = place.checkpoint_folder();
  const bool is_first = LeavesStoreProbe(place, environment);
  // With no probe to find, rank 0 has an agent of 0.2.
  if (SkipsStoreCheck(environment) || (!is_first && place.probe_node().empty())) {
    return IsS3(folder) ? absl::OkStatus() : MakeFolders(folder);
  }
  const std::string worker = absl::StrCat(assignment.key().worker());
  const absl::StatusOr<Finished> check =
      RunToEnd({ProgramFolder() / "ballast-store-check", folder, node, worker,
                is_first ? node : place.probe_node(),
                is_first ? worker : absl::StrCat(place.probe_worker())},
               environment, scratch, kStoreCheckTimeout);
  RETURN_IF_ERROR(
      Annotate(check.status(), absl::StrCat("node ", node, " cannot use the store ", folder)));
  return {static_cast<absl::StatusCode>(check->exit_code),
          absl::StrCat(check->output, ". If the script does not use $", kCheckpointDirVariable,
                       ", set env.", kSkipStoreCheckVariable, "=1")};
}

void AddScriptEnvironment(const v1::Assignment& assignment, const std::filesystem::path& error_file,
                          Environment& environment) {
  const v1::ScriptPlace& place = assignment.script();
  const auto& slots = place.node_slots();
  const auto set = [&](const char* name, const absl::AlphaNum& value) {
    environment[name] = value.Piece();
  };
  if (environment[kDeviceVariable] == "gpu") set("CUDA_VISIBLE_DEVICES", absl::StrJoin(slots, ","));
  set(kCheckpointDirVariable, place.checkpoint_folder());
  set("MASTER_ADDR", place.master_address());
  set("MASTER_PORT", place.master_port());
  set("GROUP_RANK", place.node_rank());
  set("GROUP_WORLD_SIZE", place.node_count());
  set("LOCAL_WORLD_SIZE", slots.size());
  environment.try_emplace("OMP_NUM_THREADS", "1");
  if (place.per_node()) {
    set("NODE_RANK", place.node_rank());
    set("NNODES", place.node_count());
    set("NPROC_PER_NODE", slots.size());
    // A script that spawns its own processes cannot work these out if nodes differ in their slots.
    set("BALLAST_FIRST_RANK", place.rank());
    set("BALLAST_SLOT_COUNT", place.world_size());
    return;
  }
  set("RANK", place.rank());
  set("LOCAL_RANK", std::ranges::find(slots, assignment.slot()) - slots.begin());
  set("WORLD_SIZE", place.world_size());
  set("ROLE_NAME", "default");
  set("ROLE_RANK", place.rank());
  set("ROLE_WORLD_SIZE", place.world_size());
  set("TORCHELASTIC_RUN_ID", assignment.key().job_id());
  set("TORCHELASTIC_RESTART_COUNT", place.restart_count());
  set("TORCHELASTIC_MAX_RESTARTS", place.max_restarts());
  set("TORCHELASTIC_USE_AGENT_STORE", "False");
  set("TORCHELASTIC_ERROR_FILE", error_file.string());
  environment.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
}

}  // namespace ballast
