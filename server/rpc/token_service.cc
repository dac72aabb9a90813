#include "ballast/v1/token_service.grpc.pb.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/version.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

using Context = grpc::ServerContext;

constexpr absl::Duration kLinkLifetime = absl::Hours(7 * 24);

class TokenService final : public v1::TokenService::Service {
 public:
  TokenService(Coordinator& coordinator, const Authorizer& authorizer, std::string http_url)
      : coordinator_(coordinator), authorizer_(authorizer), http_url_(std::move(http_url)) {}

  grpc::Status CreateToken(Context* context, const v1::CreateTokenRequest* request,
                           v1::CreateTokenResponse* response) override {
    return authorizer_.Serve(context, kAdmins, [&](const Caller&) {
      const std::string secret = Keyring::NewSecret();
      RETURN_IF_ERROR(
          Apply(AddToken{request->token(), Keyring::Hash(secret)}, *response->mutable_token()));
      response->set_secret(secret);
      return absl::OkStatus();
    });
  }

  grpc::Status RevokeToken(Context* context, const v1::RevokeTokenRequest* request,
                           v1::RevokeTokenResponse* response) override {
    return authorizer_.Serve(context, kAdmins, [&](const Caller&) {
      return Apply(*request, *response->mutable_token());
    });
  }

  grpc::Status ListTokens(Context* context, const v1::ListTokensRequest* /*request*/,
                          v1::ListTokensResponse* response) override {
    return authorizer_.Serve(context, kAdmins, [&](const Caller&) {
      coordinator_.Read([&](const Cluster& cluster) {
        for (const auto& [name, record] : cluster.tokens())
          *response->add_tokens() = record.token();
      });
      return absl::OkStatus();
    });
  }

  grpc::Status GetCaller(Context* context, const v1::GetCallerRequest* /*request*/,
                         v1::GetCallerResponse* response) override {
    return authorizer_.Serve(context, kViewers | kAgents | kWorkers, [&](const Caller& caller) {
      *response->mutable_token() = caller.token;
      response->set_version(kVersion);
      response->set_http_url(http_url_);
      response->set_store(
          coordinator_.Read([](const Cluster& cluster) { return cluster.options().store; }));
      return absl::OkStatus();
    });
  }

  grpc::Status CreateDashboardLink(Context* context,
                                   const v1::CreateDashboardLinkRequest* /*request*/,
                                   v1::CreateDashboardLinkResponse* response) override {
    return authorizer_.Serve(context, kViewers, [&](const Caller& caller) {
      if (caller.linked) return absl::PermissionDeniedError("a link cannot make another link");
      const absl::Time expiry = absl::Now() + kLinkLifetime;
      response->set_url(http_url_ +
                        "/#token=" + authorizer_.keyring().LinkSecret(caller.token.name(), expiry));
      *response->mutable_expire_time() = ToTimestamp(expiry);
      return absl::OkStatus();
    });
  }

 private:
  absl::Status Apply(const ClusterEvent& event, v1::Token& token) {
    ASSIGN_OR_RETURN(const Change change, coordinator_.Process(event));
    token = change.tokens.begin()->second.token();
    return absl::OkStatus();
  }

  Coordinator& coordinator_;
  const Authorizer& authorizer_;
  const std::string http_url_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewTokenService(Coordinator& coordinator,
                                               const Authorizer& authorizer, std::string http_url) {
  return std::make_unique<TokenService>(coordinator, authorizer, std::move(http_url));
}

}  // namespace ballast
