// ballast-server: the coordinator.

#include <CLI/CLI.hpp>
#include <absl/log/log.h>
#include <sys/resource.h>

#include "common/daemon.h"
#include "common/files.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/uri.h"
#include "common/version.h"
#include "server/server.h"

namespace ballast {
namespace {

struct Flags {
  std::filesystem::path state;
  std::string token_file;
  std::string agent_token_file;
  std::string store;
  std::filesystem::path tensorboard;
  double heartbeat_timeout = 10;
  double worker_patience = 600;
  double keep_days = 90;
  int max_jobs = ClusterOptions().max_jobs;
  int64_t max_log_mib = CoordinatorOptions().max_log_bytes >> 20;
  ServerOptions server{.listen = "127.0.0.1:7460"};
};

// Each agent and each worker has a connection, and the usual soft limit is 1,024.
void AllowManyConnections() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

absl::Status Serve(const Flags& flags) {
  AllowManyConnections();
  const std::filesystem::path state = std::filesystem::absolute(flags.state);
  RETURN_IF_ERROR(MakeFolders(state, 0700));
  ServerOptions options = flags.server;
  options.keys.signing_key = state / "signing-key";
  ASSIGN_OR_RETURN(options.keys.admin_secret, ReadToken(flags.token_file));
  if (!flags.agent_token_file.empty()) {
    ASSIGN_OR_RETURN(options.keys.agent_secret, ReadToken(flags.agent_token_file));
  }
  options.coordinator = {
      .database = state / "ballast.db",
      .tensorboard = flags.tensorboard.empty() ? state / "tensorboard" : flags.tensorboard,
      .max_log_bytes = flags.max_log_mib << 20,
      .keep = DaysOrForever(flags.keep_days),
      .cluster = {
          .store = ResolveUri(flags.store.empty() ? (state / "checkpoints").string() : flags.store,
                              std::filesystem::current_path()),
          .heartbeat_timeout = absl::Seconds(flags.heartbeat_timeout),
          .worker_patience = absl::Seconds(flags.worker_patience),
          .max_jobs = flags.max_jobs}};
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  LOG(INFO) << "listening on " << server->address() << ", with the dashboard at "
            << server->http_url();
  AwaitStopSignal();
  LOG(INFO) << "stopping";
  return absl::OkStatus();
}

void DeclareNetwork(CLI::App& app, ServerOptions& server) {
  app.add_option("--listen", server.listen, "HOST:PORT, or unix:PATH");
  app.add_option("--http-listen", server.http_listen,
                 "HOST:PORT for the dashboard and /metrics (default: a free port)");
  app.add_option("--http-url", server.http_url,
                 "How people reach the dashboard, if through a proxy");
  CLI::Option* certificate = app.add_option("--tls-cert", server.tls_certificate,
                                            "PEM file with the certificate and its chain");
  CLI::Option* key = app.add_option("--tls-key", server.tls_key, "PEM file with its key");
  certificate->needs(key);
  key->needs(certificate);
  app.add_flag("--insecure-no-tls", server.no_tls,
               "Take tokens and jobs off the network in the clear")
      ->excludes(certificate);
}

void DeclareLimits(CLI::App& app, Flags& flags) {
  app.add_option("--max-jobs", flags.max_jobs, "Jobs that may be queued or running")
      ->envname("BALLAST_MAX_JOBS")
      ->check(CLI::PositiveNumber);
  app.add_option("--max-streams", flags.server.max_streams, "Calls that one token may have open")
      ->envname("BALLAST_MAX_STREAMS")
      ->check(CLI::Range(8, 100'000));
  app.add_option("--max-log-mib", flags.max_log_mib, "How much of each job's newest output is kept")
      ->envname("BALLAST_MAX_LOG_MIB")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--keep-days", flags.keep_days,
                 "How long a job's output and its workdir stay after its end; 0 for ever")
      ->envname("BALLAST_KEEP_DAYS")
      ->check(CLI::NonNegativeNumber);
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  ballast::Flags flags;
  CLI::App app("Ballast's coordinator.", "ballast-server");
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", ballast::kVersion);
  app.add_option("--state", flags.state, "Folder for the database")->required();
  app.add_option("--token-file", flags.token_file, "File with the admin's token")->required();
  app.add_option("--agent-token-file", flags.agent_token_file, "File with a token for agents");
  ballast::DeclareNetwork(app, flags.server);
  ballast::DeclareLimits(app, flags);
  app.add_option("--tensorboard", flags.tensorboard,
                 "Folder for TensorBoard's event files (default: under --state)");
  app.add_option("--store", flags.store,
                 "Folder or s3:// URI for checkpoints (default: under --state)")
      ->envname("BALLAST_STORE");
  app.add_option("--heartbeat-timeout", flags.heartbeat_timeout,
                 "Seconds of silence after which a node or worker is lost")
      ->envname("BALLAST_HEARTBEAT_TIMEOUT")
      ->check(CLI::Range(2.0, 86400.0));
  app.add_option("--worker-patience", flags.worker_patience,
                 "Seconds that workers who cannot train wait for an absent coordinator")
      ->envname("BALLAST_WORKER_PATIENCE")
      ->check(CLI::PositiveNumber);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return ballast::RunDaemon("ballast-server", [&] { return ballast::Serve(flags); });
}
