#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <grpcpp/server_context.h>

#include <string>

namespace ballast {

// The door that every handler goes through.
class TokenCheck {
 public:
  explicit TokenCheck(const std::string& token) : expected_("Bearer " + token) {}

  // Runs `handler` if the call carries the token.
  grpc::Status Serve(const grpc::ServerContext* context,
                     absl::FunctionRef<absl::Status()> handler) const;

 private:
  std::string expected_;
};

}  // namespace ballast
