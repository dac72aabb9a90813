#include "server/rpc/keyring.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <array>

#include "common/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/job.h"

namespace ballast {
namespace {

// A signed secret reads KIND:NAME:NUMBER:SIGNATURE.
constexpr std::string_view kWorkerKind = "ballast-worker";
constexpr std::string_view kLinkKind = "ballast-link";

using Digest = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

const unsigned char* Bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string Hex(const Digest& digest) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

bool EqualInConstantTime(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

Caller Named(std::string_view name, v1::Role role) {
  Caller caller;
  caller.token.set_name(name);
  caller.token.set_role(role);
  return caller;
}

absl::Status Unknown() {
  return absl::UnauthenticatedError("the token is missing, wrong, revoked or out of date");
}

}  // namespace

std::string Caller::owner() const {
  return token.role() == v1::ROLE_ADMIN || token.role() == v1::ROLE_USER ? token.name() : "";
}

absl::StatusOr<Keyring> Keyring::Open(const Coordinator& coordinator, const Options& options) {
  if (options.agent_secret == options.admin_secret) {
    return absl::InvalidArgumentError("the agents' token is the same as the admin's");
  }
  Keyring self(coordinator);
  self.admin_hash_ = Hash(options.admin_secret);
  if (!options.agent_secret.empty()) self.agent_hash_ = Hash(options.agent_secret);
  if (absl::IsNotFound(ReadToken(options.signing_key).status())) {
    RETURN_IF_ERROR(WriteFileAtomically(options.signing_key, RandomHex(64), 0600));
  }
  ASSIGN_OR_RETURN(self.key_, ReadToken(options.signing_key));
  return self;
}

std::string Keyring::NewSecret() { return "ballast_" + RandomHex(48); }

// Secrets are long and random, so a slow or salted hash would add nothing.
std::string Keyring::Hash(std::string_view secret) {
  Digest digest{};
  SHA256(Bytes(secret), secret.size(), digest.data());
  return Hex(digest);
}

std::string Keyring::Sign(const std::string& claim, const std::string& bound_to) const {
  const std::string text = claim + ":" + bound_to;
  Digest digest{};
  HMAC(EVP_sha256(), key_.data(), static_cast<int>(key_.size()), Bytes(text), text.size(),
       digest.data(), nullptr);
  return claim + ":" + Hex(digest);
}

std::string Keyring::WorkerSecret(const v1::WorkerKey& key) const {
  return Sign(absl::StrCat(kWorkerKind, ":", key.job_id(), ":", key.worker()), "");
}

std::string Keyring::LinkSecret(const std::string& name, absl::Time expiry) const {
  return Sign(absl::StrCat(kLinkKind, ":", name, ":", absl::ToUnixSeconds(expiry)),
              HashOfToken(name));
}

std::string Keyring::HashOfToken(const std::string& name) const {
  if (name == kAdminName) return admin_hash_;
  return coordinator_->Read([&](const Cluster& cluster) {
    const TokenRecord* record = cluster.token(name);
    return record == nullptr || record->token().revoked() ? "" : record->hash();
  });
}

absl::StatusOr<Caller> Keyring::IdentifySigned(std::string_view secret) const {
  const std::vector<std::string> parts = absl::StrSplit(secret, absl::MaxSplits(':', 3));
  int64_t number = 0;
  if (parts.size() != 4 || !absl::SimpleAtoi(parts[2], &number)) return Unknown();
  const std::string& name = parts[1];
  if (parts[0] == kLinkKind) {
    const absl::Time expiry = absl::FromUnixSeconds(number);
    if (!EqualInConstantTime(secret, LinkSecret(name, expiry)) || HashOfToken(name).empty() ||
        expiry < absl::Now()) {
      return Unknown();
    }
    Caller caller = Named(name, v1::ROLE_VIEWER);
    caller.linked = true;
    return caller;
  }
  Caller caller = Named(absl::StrCat("worker ", number, " of job ", name), v1::ROLE_WORKER);
  caller.worker.set_job_id(name);
  caller.worker.set_worker(static_cast<int>(number));
  if (!EqualInConstantTime(secret, WorkerSecret(caller.worker))) return Unknown();
  RETURN_IF_ERROR(coordinator_->Read(
      [&](const Cluster& cluster) { return JobOfLiveWorker(cluster, caller.worker).status(); }));
  return caller;
}

absl::StatusOr<Caller> Keyring::Identify(std::string_view header) const {
  if (!absl::ConsumePrefix(&header, "Bearer ")) return Unknown();
  const std::string hash = Hash(header);
  if (EqualInConstantTime(hash, admin_hash_)) return Named(kAdminName, v1::ROLE_ADMIN);
  if (EqualInConstantTime(hash, agent_hash_)) return Named("the agents", v1::ROLE_AGENT);
  Caller caller;
  coordinator_->Read([&](const Cluster& cluster) {
    if (const TokenRecord* record = cluster.TokenOfHash(hash)) caller.token = record->token();
  });
  if (caller.token.name().empty()) return IdentifySigned(header);
  if (caller.token.revoked()) return Unknown();
  return caller;
}

}  // namespace ballast
