#include "server/rpc/authorizer.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/rpc.h"
#include "common/status.h"

namespace ballast {
namespace {

std::string_view HeaderOf(const grpc::ServerContext* context) {
  const auto found = context->client_metadata().find("authorization");
  if (found == context->client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

}  // namespace

absl::StatusOr<Caller> Authorizer::Admit(std::string_view header, Roles roles) const {
  ASSIGN_OR_RETURN(Caller caller, keyring_.Identify(header));
  if ((roles & (1U << caller.token.role())) != 0) return caller;
  return absl::PermissionDeniedError(
      absl::StrFormat("the token of %s has the role %s, which may not do this", caller.token.name(),
                      ShortName(caller.token.role())));
}

int Authorizer::Count(const std::string& name, int change) const {
  const absl::MutexLock lock(mutex_);
  const int count = open_calls_[name] += change;
  if (count == 0) open_calls_.erase(name);
  return count;
}

grpc::Status Authorizer::Serve(const grpc::ServerContext* context, Roles roles,
                               absl::FunctionRef<absl::Status(const Caller&)> handler) const {
  const absl::StatusOr<Caller> caller = Admit(HeaderOf(context), roles);
  if (!caller.ok()) return ToGrpc(caller.status());
  // All the nodes of a cluster may share one token.
  if (roles == kAgents) return ToGrpc(handler(*caller));
  const std::string name = (caller->linked ? "the link of " : "") + caller->token.name();
  const absl::Cleanup close = [&] { Count(name, -1); };
  if (Count(name, 1) > max_streams_) {
    return {grpc::StatusCode::RESOURCE_EXHAUSTED,
            absl::StrFormat("%s has %d calls open, which is the coordinator's --max-streams", name,
                            max_streams_)};
  }
  return ToGrpc(handler(*caller));
}

absl::Status Authorizer::Recheck(const grpc::ServerContext* context) const {
  if (context->IsCancelled()) return absl::CancelledError("the caller has gone");
  return keyring_.Identify(HeaderOf(context)).status();
}

}  // namespace ballast
