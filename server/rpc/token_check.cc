#include "server/rpc/token_check.h"

#include <openssl/crypto.h>

#include "common/rpc.h"

namespace ballast {

grpc::Status TokenCheck::Serve(const grpc::ServerContext* context,
                               absl::FunctionRef<absl::Status()> handler) const {
  const auto header = context->client_metadata().find("authorization");
  if (header == context->client_metadata().end() || header->second.size() != expected_.size() ||
      CRYPTO_memcmp(header->second.data(), expected_.data(), expected_.size()) != 0) {
    return {grpc::StatusCode::UNAUTHENTICATED, "the token is missing or wrong"};
  }
  return ToGrpc(handler());
}

}  // namespace ballast
