// ballast-server: the coordinator.

#include <CLI/CLI.hpp>
#include <absl/log/log.h>

#include "common/daemon.h"
#include "common/files.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/uri.h"
#include "common/version.h"
#include "server/rpc/server.h"

namespace ballast {
namespace {

struct Flags {
  std::filesystem::path state;
  std::string listen = "127.0.0.1:7460";
  std::string token_file;
  std::string store;
  double heartbeat_timeout = 10;
  double worker_patience = 600;
};

absl::Status Serve(const Flags& flags) {
  const std::filesystem::path state = std::filesystem::absolute(flags.state);
  RETURN_IF_ERROR(MakeFolders(state, 0700));
  ServerOptions options{.listen = flags.listen, .database = state / "ballast.db"};
  ASSIGN_OR_RETURN(options.token, ReadToken(flags.token_file));
  options.cluster = {
      .store = ResolveUri(flags.store.empty() ? (state / "checkpoints").string() : flags.store,
                          std::filesystem::current_path()),
      .heartbeat_timeout = absl::Seconds(flags.heartbeat_timeout),
      .worker_patience = absl::Seconds(flags.worker_patience)};
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  LOG(INFO) << "listening on " << server->address();
  AwaitStopSignal();
  LOG(INFO) << "stopping";
  return absl::OkStatus();
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  ballast::Flags flags;
  CLI::App app("Ballast's coordinator.", "ballast-server");
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", ballast::kVersion);
  app.add_option("--state", flags.state, "Folder for the database")->required();
  app.add_option("--token-file", flags.token_file, "File with the token that callers must send")
      ->required();
  app.add_option("--listen", flags.listen, "A loopback HOST:PORT, or unix:PATH");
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
