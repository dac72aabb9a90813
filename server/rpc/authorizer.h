#pragma once

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/server_context.h>

#include <map>
#include <string>

#include "server/rpc/keyring.h"

namespace ballast {

// Sets of roles. An admin is in all of them.
using Roles = uint32_t;
inline constexpr Roles kAdmins = 1U << v1::ROLE_ADMIN;
inline constexpr Roles kUsers = kAdmins | (1U << v1::ROLE_USER);
inline constexpr Roles kViewers = kUsers | (1U << v1::ROLE_VIEWER);
inline constexpr Roles kAgents = kAdmins | (1U << v1::ROLE_AGENT);
inline constexpr Roles kWorkers = kAdmins | (1U << v1::ROLE_WORKER);

// Every handler goes through here. Thread-safe.
class Authorizer {
 public:
  Authorizer(Keyring keyring, int max_streams)
      : keyring_(std::move(keyring)), max_streams_(max_streams) {}

  const Keyring& keyring() const { return keyring_; }

  // The caller, if the header has a token of one of these roles.
  absl::StatusOr<Caller> Admit(std::string_view header, Roles roles) const;

  // Runs `handler` for a caller that Admit accepts, unless it has too many calls open.
  grpc::Status Serve(const grpc::ServerContext* context, Roles roles,
                     absl::FunctionRef<absl::Status(const Caller&)> handler) const;

  // For a long call: an error once its token has been revoked, or its caller has gone.
  absl::Status Recheck(const grpc::ServerContext* context) const;

 private:
  // Returns how many calls the token then has open.
  int Count(const std::string& name, int change) const;

  const Keyring keyring_;
  const int max_streams_;
  mutable absl::Mutex mutex_;
  mutable std::map<std::string, int> open_calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ballast
