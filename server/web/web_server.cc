#include "server/web/web_server.h"

#include <httplib.h>

#include "common/address.h"
#include "common/status.h"
#include "common/text.h"
#include "server/web/files.h"
#include "server/web/pages.h"
#include "server/web/prometheus.h"

namespace ballast {
namespace {

using httplib::Request;
using httplib::Response;

constexpr char kJson[] = "application/json";
constexpr char kText[] = "text/plain; charset=utf-8";
// A connection keeps its thread for as long as it is open.
constexpr size_t kThreads = 4;
constexpr size_t kMostThreads = 128;

int HttpStatus(const absl::Status& status) {
  if (absl::IsUnauthenticated(status) || absl::IsAborted(status)) return 401;
  if (absl::IsPermissionDenied(status)) return 403;
  if (absl::IsNotFound(status)) return 404;
  return absl::IsInternal(status) || absl::IsDataLoss(status) ? 500 : 400;
}

void AddData(httplib::Server& server, Coordinator& coordinator, const Authorizer& authorizer) {
  using Page = absl::StatusOr<std::string> (*)(Coordinator&, const Caller&, const Query&);
  const auto add = [&](const char* path, const char* type, Page page) {
    server.Get(path, [&coordinator, &authorizer, type, page](const Request& request,
                                                             Response& response) {
      const absl::StatusOr<Caller> caller =
          authorizer.Admit(request.get_header_value("Authorization"), kViewers);
      const absl::StatusOr<std::string> body =
          caller.ok() ? page(coordinator, *caller, {request.params.begin(), request.params.end()})
                      : caller.status();
      response.status = body.ok() ? 200 : HttpStatus(body.status());
      if (response.status == 401) response.set_header("WWW-Authenticate", "Bearer");
      response.set_header("Cache-Control", "no-store");
      response.set_content(body.ok() ? *body : ValidUtf8(body.status().message()),
                           body.ok() ? type : kText);
    });
  };
  add("/api/jobs", kJson, JobsPage);
  add("/api/nodes", kJson, NodesPage);
  add("/api/job", kJson, JobPage);
  add("/api/curves", kJson, CurvesPage);
  add("/api/compare", kJson, ComparePage);
  add("/api/logs", kJson, LogsPage);
  add("/metrics", "text/plain; version=0.0.4; charset=utf-8",
      [](Coordinator& each, const Caller&, const Query&) { return PrometheusText(each); });
}

// These hold nothing of the cluster, so they need no token.
void AddFiles(httplib::Server& server) {
  const std::map<std::string, std::string> types = {{".html", "text/html; charset=utf-8"},
                                                    {".css", "text/css; charset=utf-8"},
                                                    {".js", "text/javascript; charset=utf-8"},
                                                    {".svg", "image/svg+xml"}};
  for (const auto& file : WebFiles()) {
    const std::string_view name = file.first;
    const std::string_view bytes = file.second;
    const std::string tag = absl::StrCat("\"", std::hash<std::string_view>()(bytes), "\"");
    server.Get(name == "index.html" ? "/" : absl::StrCat("/", name),
               [bytes, tag, media = types.at(std::filesystem::path(name).extension())](
                   const Request& request, Response& response) {
                 response.set_header("Cache-Control", "no-cache");
                 response.set_header("ETag", tag);
                 if (request.get_header_value("If-None-Match") == tag) {
                   response.status = 304;
                 } else {
                   response.set_content(bytes.data(), bytes.size(), media);
                 }
               });
  }
  server.Get("/healthz",
             [](const Request&, Response& response) { response.set_content("ok\n", kText); });
}

}  // namespace

WebServer::WebServer() = default;

absl::StatusOr<std::unique_ptr<WebServer>> WebServer::Start(Coordinator& coordinator,
                                                            const Authorizer& authorizer,
                                                            const Options& options) {
  std::unique_ptr<WebServer> self(new WebServer);
  const bool tls = !options.tls_key.empty();
  self->server_ = tls ? std::make_unique<httplib::SSLServer>(options.tls_certificate.c_str(),
                                                             options.tls_key.c_str())
                      : std::make_unique<httplib::Server>();
  httplib::Server& server = *self->server_;
  if (!server.is_valid()) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.tls_certificate, " and ", options.tls_key, " are not a certificate and its key"));
  }
  server.new_task_queue = [] { return new httplib::ThreadPool(kThreads, kMostThreads, 1024); };
  // By default a second server could bind the same port.
  server.set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  server.set_tcp_nodelay(true);
  server.set_payload_max_length(1024);
  // The charts style their own elements, and draw their pictures from data.
  server.set_default_headers(
      {{"Content-Security-Policy",
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Referrer-Policy", "no-referrer"}});
  AddFiles(server);
  AddData(server, coordinator, authorizer);

  const std::string host = HostOf(options.listen);
  int port = PortOf(options.listen);
  if (port == 0) {
    port = server.bind_to_any_port(host);
  } else if (port > 0 && !server.bind_to_port(host, port)) {
    port = -1;
  }
  if (port < 0) return absl::UnavailableError("cannot listen on " + options.listen);
  self->url_ = (tls ? "https://" : "http://") + JoinHostPort(host, port);
  self->listener_ = std::jthread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return self;
}

WebServer::~WebServer() {
  if (listener_.joinable()) server_->stop();
}

}  // namespace ballast
