// ballast-agent: runs the workers of one node.

#include <CLI/CLI.hpp>
#include <absl/log/log.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "agent/agent.h"
#include "agent/own_address.h"
#include "common/address.h"
#include "common/daemon.h"
#include "common/status.h"
#include "common/version.h"

namespace ballast {
namespace {

// For a coordinator that is restarted at the same time, as in an upgrade.
constexpr absl::Duration kFinalReportPatience = absl::Seconds(30);

struct Flags {
  std::string server;
  std::string token_file;
  std::filesystem::path state;
  std::string name;
  std::string address;
  Transport transport = Transport::FromEnvironment();
  std::vector<std::string> labels;
  std::optional<int> cpu_slots;
  int min_gpus = 0;
  double grace = 120;
  double keep_days = 30;
};

bool StopSignalled(absl::Duration within = absl::Milliseconds(20)) {
  const sigset_t signals = StopSignals();
  const timespec period = absl::ToTimespec(within);
  return sigtimedwait(&signals, nullptr, &period) > 0;
}

// Empty to leave the choice to NCCL and Gloo.
std::string InterfaceForWorkers(const Flags& flags, const std::string& address) {
  // The route to a coordinator on this machine says nothing of where other nodes are.
  if (flags.address.empty() && IsLocal(flags.server)) return "";
  const absl::StatusOr<std::string> name = InterfaceWithAddress(address);
  LOG_IF(WARNING, !name.ok()) << name.status().message()
                              << ", so NCCL will choose one, unless NCCL_SOCKET_IFNAME is set";
  return name.value_or("");
}

absl::Status Serve(const Flags& flags) {
  const std::filesystem::path state = std::filesystem::absolute(flags.state);
  RETURN_IF_ERROR(MakeFolders(state, 0700));
  ASSIGN_OR_RETURN(std::string token, ReadToken(flags.token_file));
  Transport transport = flags.transport;
  if (!transport.ca_file.empty() && transport.UsesTls(flags.server)) {
    RETURN_IF_ERROR(ReadPem(transport.ca_file).status());
    transport.ca_file = std::filesystem::absolute(transport.ca_file);  // Workers read it too.
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Inventory> inventory,
                   Inventory::Discover(flags.cpu_slots, flags.min_gpus));
  v1::Node node;
  node.set_name(flags.name);
  node.set_address(flags.address);
  // The agent may be started before the coordinator's name is known to DNS.
  while (node.address().empty()) {
    const absl::StatusOr<std::string> address = OwnAddressTowards(flags.server);
    node.set_address(address.value_or(""));
    LOG_IF_EVERY_N_SEC(WARNING, !address.ok(), 30) << address.status().message();
    if (!address.ok() && StopSignalled(absl::Seconds(1))) return absl::OkStatus();
  }
  for (const std::string& label : flags.labels) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(label, absl::MaxSplits('=', 1));
    (*node.mutable_labels())[pair.first] = pair.second;
  }

  Agent agent(Connection(flags.server, std::move(token), transport), std::move(inventory),
              {.node = node,
               .state = state,
               .interface = InterfaceForWorkers(flags, node.address()),
               .keep = DaysOrForever(flags.keep_days)});
  while (!StopSignalled()) RETURN_IF_ERROR(agent.status());
  LOG(INFO) << "draining; a second signal kills the workers";
  agent.Drain();
  const absl::Time deadline = absl::Now() + absl::Seconds(flags.grace);
  while (!agent.idle() && absl::Now() < deadline) {
    if (StopSignalled()) return absl::OkStatus();
  }
  agent.Stop();
  // Beside its coordinator it keeps its state folder, so the next agent can send the report.
  if (IsUnixSocket(flags.server)) return absl::OkStatus();
  const absl::Time give_up = std::min(deadline, absl::Now() + kFinalReportPatience);
  while (!agent.SendFinalReport() && absl::Now() < give_up &&
         !StopSignalled(absl::Milliseconds(200))) {
    LOG_FIRST_N(INFO, 1) << "waiting for the coordinator, to tell it that this node has stopped";
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  ballast::Flags flags{.name = ballast::HostName()};
  CLI::App app("Runs Ballast's workers on one node.", "ballast-agent");
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", ballast::kVersion);
  app.add_option("--server", flags.server, "The coordinator's address")->required();
  app.add_option("--token-file", flags.token_file, "File with an agent's token")->required();
  app.add_option("--ca-file", flags.transport.ca_file,
                 "Certificates to trust for TLS (default: $BALLAST_CA_FILE, or the system's)");
  app.add_flag("--insecure-no-tls", flags.transport.no_tls,
               "Send the token and the jobs over the network in the clear");
  app.add_option("--state", flags.state, "Folder for workers' logs and code")->required();
  app.add_option("--name", flags.name, "The node's name");
  app.add_option(
         "--address", flags.address,
         "Where other nodes' workers reach this one's (default: its address on the route to "
         "the coordinator)")
      ->check([](const std::string& host) {
        const bool has_more =
            std::ranges::count(host, ':') == 1 || host.find_first_of("/[ ") != std::string::npos;
        return has_more ? "must be a host's name or IP address alone, with no port" : "";
      });
  app.add_option("--label", flags.labels, "NAME=VALUE, for jobs' node_selector");
  app.add_option("--cpu-slots", flags.cpu_slots,
                 "CPU workers (default: one per core, or none with GPUs)")
      ->check(CLI::Range(0, 4096));
  app.add_option("--min-gpus", flags.min_gpus, "Fail to start with fewer usable GPUs than this")
      ->envname("BALLAST_MIN_GPUS")
      ->check(CLI::Range(0, 4096));
  app.add_option("--grace", flags.grace, "Seconds that workers get to leave after SIGTERM")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--keep-days", flags.keep_days,
                 "How long a job's logs and code stay after its last worker here; 0 for ever")
      ->envname("BALLAST_NODE_KEEP_DAYS")
      ->check(CLI::NonNegativeNumber);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return ballast::RunDaemon("ballast-agent", [&] { return ballast::Serve(flags); });
}
