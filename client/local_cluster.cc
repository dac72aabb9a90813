#include "client/local_cluster.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "client/client.h"
#include "common/spawn.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kStartTimeout = absl::Seconds(60);
// Longer than the grace that the agent gives its workers.
constexpr absl::Duration kStopTimeout = absl::Seconds(150);
constexpr absl::Duration kCheckPeriod = absl::Milliseconds(10);

// Present while the cluster runs only because a command borrowed it.
constexpr char kTemporaryMark[] = "temporary";

std::optional<int> ReadNumber(const fs::path& path) {
  int number = 0;
  if (!absl::SimpleAtoi(ReadFile(path, 64).value_or(""), &number)) return std::nullopt;
  return number;
}

std::optional<v1::Node> ReadyNode(const Client& client, int agent_pid) {
  const v1::ListNodesResponse nodes = client.Nodes().value_or(v1::ListNodesResponse());
  for (const v1::Node& node : nodes.nodes()) {
    if (node.agent_pid() == agent_pid && node.state() != v1::NODE_STATE_LOST) return node;
  }
  return std::nullopt;
}

}  // namespace

LocalCluster::LocalCluster() : home_(BallastHome()) {}

std::string LocalCluster::Address() const {
  const std::string path = home_ / "server.sock";
  // A socket's path is short, and gRPC reads the address as a URI.
  if (path.size() < sizeof(sockaddr_un::sun_path) &&
      path.find_first_of("%?#,") == std::string::npos) {
    return "unix:" + path;
  }
  const std::string name = ReadFile(home_ / "socket-name", 64).value_or("none");
  return "unix-abstract:ballast-" + name;
}

Connection LocalCluster::Connect() const {
  return {Address(), ReadToken(home_ / "token").value_or("")};
}

absl::StatusOr<Descriptor> LocalCluster::LockHome() const {
  RETURN_IF_ERROR(MakeFolders(home_, 0700));
  return LockFile(home_ / "home.lock", LockMode::kWait);
}

std::optional<int> LocalCluster::RunningPid(const std::string& daemon) const {
  const fs::path file = home_ / (daemon + ".pid");
  if (!absl::IsUnavailable(LockFile(file, LockMode::kTry).status())) return std::nullopt;
  return ReadNumber(file);
}

absl::Status LocalCluster::Launch(const std::string& daemon, std::vector<std::string> flags) const {
  const fs::path file = home_ / (daemon + ".pid");
  ASSIGN_OR_RETURN(const Descriptor lock, LockFile(file, LockMode::kTry));
  flags.insert(flags.begin(),
               {ProgramFolder() / ("ballast-" + daemon), "--token-file", home_ / "token"});
  ASSIGN_OR_RETURN(const pid_t pid,
                   Spawn(std::move(flags), CurrentEnvironment(), home_ / (daemon + ".log"), lock));
  const std::string text = absl::StrCat(pid, "\n");
  if (ftruncate(lock.get(), 0) != 0 || pwrite(lock.get(), text.data(), text.size(), 0) < 0) {
    return FileError("write", file);
  }
  return absl::OkStatus();
}

absl::Status LocalCluster::StartFailure(const std::string& daemon) const {
  const fs::path log = home_ / (daemon + ".log");
  return absl::InternalError(absl::StrFormat("the local %s did not start: %s (see %s)", daemon,
                                             absl::StrJoin(LastLines(log, 1), ""), log.string()));
}

absl::StatusOr<v1::LocalClusterInfo> LocalCluster::Start(std::optional<int> cpu_slots,
                                                         bool with_agent) const {
  for (const char* secret : {"token", "socket-name"}) {
    if (ReadToken(home_ / secret).ok()) continue;
    RETURN_IF_ERROR(WriteFileAtomically(home_ / secret, RandomHex(48), 0600));
  }
  std::vector<std::string> agent_flags = {"--server", Address(), "--state", home_ / "agent"};
  if (cpu_slots) agent_flags.push_back(absl::StrCat("--cpu-slots=", *cpu_slots));

  // A daemon that was just killed may still hold its lock, so every round looks again.
  std::set<std::string> launched;
  const auto ensure = [&](const std::string& daemon,
                          const std::vector<std::string>& flags) -> absl::Status {
    if (RunningPid(daemon)) return absl::OkStatus();
    return launched.insert(daemon).second ? Launch(daemon, flags) : StartFailure(daemon);
  };
  for (const absl::Time end = absl::Now() + kStartTimeout; absl::Now() < end;
       absl::SleepFor(kCheckPeriod)) {
    RETURN_IF_ERROR(ensure("server", {"--listen", Address(), "--state", home_}));
    const Client client(Connect());  // A new one each time, which has no back-off to wait out.
    // A coordinator of an earlier release may still be running, and has no such call.
    const absl::StatusOr<v1::GetCallerResponse> caller = client.Caller();
    if (!caller.ok() && !absl::IsUnimplemented(caller.status())) continue;
    v1::LocalClusterInfo info;
    if (!with_agent) return info;
    RETURN_IF_ERROR(ensure("agent", agent_flags));
    info.set_server_pid(RunningPid("server").value_or(0));
    info.set_agent_pid(RunningPid("agent").value_or(0));
    info.set_address(Address());
    info.set_token_file(home_ / "token");
    if (caller.ok()) info.set_http_url(caller->http_url());
    if (ReadyNode(client, info.agent_pid())) return info;
  }
  return StartFailure(RunningPid("agent") ? "agent" : "server");
}

absl::StatusOr<v1::LocalClusterInfo> LocalCluster::Up(std::optional<int> cpu_slots) const {
  ASSIGN_OR_RETURN(const Descriptor lock, LockHome());
  const std::optional<int> last = ReadNumber(home_ / "cpu-slots");
  ASSIGN_OR_RETURN(v1::LocalClusterInfo info, Start(cpu_slots ? cpu_slots : last));
  unlink((home_ / kTemporaryMark).c_str());
  if (!cpu_slots) return info;
  const v1::Node node = ReadyNode(Client(Connect()), info.agent_pid()).value_or(v1::Node());
  const auto running = std::ranges::count(node.slots(), v1::DEVICE_CPU, &v1::Slot::device);
  if (running != *cpu_slots) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the local cluster is already up with %s. Run `ballast down` first; its "
                        "jobs go on afterwards",
                        Count(running, "CPU slot")));
  }
  RETURN_IF_ERROR(WriteFileAtomically(home_ / "cpu-slots", absl::StrCat(*cpu_slots)));
  return info;
}

absl::StatusOr<bool> LocalCluster::Stop() const {
  bool was_running = false;
  // The agent goes first: its workers need the coordinator to save.
  for (const std::string daemon : {"agent", "server"}) {
    const std::optional<int> pid = RunningPid(daemon);
    if (!pid) continue;
    was_running = true;
    kill(*pid, SIGTERM);
    kill(*pid, SIGCONT);
    for (const absl::Time end = absl::Now() + kStopTimeout; RunningPid(daemon);
         absl::SleepFor(kCheckPeriod)) {
      if (absl::Now() < end) continue;
      return absl::DeadlineExceededError(
          absl::StrFormat("the local %s, process %d, did not stop", daemon, *pid));
    }
  }
  unlink((home_ / kTemporaryMark).c_str());
  return was_running;
}

absl::StatusOr<bool> LocalCluster::Down() const {
  ASSIGN_OR_RETURN(const Descriptor lock, LockHome());
  return Stop();
}

bool LocalCluster::IsDown() const {
  return !RunningPid("agent") &&
         (!RunningPid("server") || access((home_ / kTemporaryMark).c_str(), F_OK) == 0);
}

absl::StatusOr<Descriptor> LocalCluster::Borrow(int cpu_slots) const {
  ASSIGN_OR_RETURN(const Descriptor lock, LockHome());
  std::optional<int> slots = ReadNumber(home_ / "cpu-slots");
  if (IsDown()) {
    RETURN_IF_ERROR(WriteFileAtomically(home_ / kTemporaryMark, ""));
    slots = std::max<int>(cpu_slots, slots.value_or(std::thread::hardware_concurrency()));
  }
  RETURN_IF_ERROR(Start(slots).status());
  return LockFile(home_ / "borrowers.lock", LockMode::kShared);
}

absl::StatusOr<std::optional<Descriptor>> LocalCluster::BorrowToRead() const {
  // Without the lock first, which `down` keeps for as long as jobs take to save.
  if (access((home_ / "ballast.db").c_str(), F_OK) != 0 || RunningPid("agent")) return std::nullopt;
  ASSIGN_OR_RETURN(const Descriptor lock, LockHome());
  if (!IsDown()) return std::nullopt;
  RETURN_IF_ERROR(WriteFileAtomically(home_ / kTemporaryMark, ""));
  RETURN_IF_ERROR(Start(std::nullopt, /*with_agent=*/false).status());
  return LockFile(home_ / "borrowers.lock", LockMode::kShared);
}

absl::Status LocalCluster::GiveBack(Descriptor loan) const {
  ASSIGN_OR_RETURN(const Descriptor lock, LockHome());
  {
    const Descriptor closed = std::move(loan);
  }
  if (access((home_ / kTemporaryMark).c_str(), F_OK) != 0 ||
      !LockFile(home_ / "borrowers.lock", LockMode::kTry).ok()) {
    return absl::OkStatus();
  }
  return Stop().status();
}

}  // namespace ballast
