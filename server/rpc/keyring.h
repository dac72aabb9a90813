#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "server/coordinator/coordinator.h"

namespace ballast {

// Who is behind a call.
struct Caller {
  v1::Token token;
  // For ROLE_WORKER.
  v1::WorkerKey worker;
  // It came through a dashboard link, and so may not make another.
  bool linked = false;

  // The name under which it has jobs of its own, or "".
  std::string owner() const;
};

// Makes secrets and recognises them. Those of workers and of dashboard links are signed, not
// stored. Thread-safe.
class Keyring {
 public:
  struct Options {
    std::string admin_secret;
    // Optional.
    std::string agent_secret;
    // Made if it is missing.
    std::filesystem::path signing_key;
  };

  static absl::StatusOr<Keyring> Open(const Coordinator& coordinator, const Options& options);

  static std::string NewSecret();
  static std::string Hash(std::string_view secret);

  std::string WorkerSecret(const v1::WorkerKey& key) const;
  std::string LinkSecret(const std::string& name, absl::Time expiry) const;

  // `header` is "Bearer SECRET". Fails with UNAUTHENTICATED, or with ABORTED for a worker that is
  // no longer part of its job.
  absl::StatusOr<Caller> Identify(std::string_view header) const;

 private:
  explicit Keyring(const Coordinator& coordinator) : coordinator_(&coordinator) {}

  std::string Sign(const std::string& claim, const std::string& bound_to) const;
  // "" if no token of that name is in force.
  std::string HashOfToken(const std::string& name) const;
  absl::StatusOr<Caller> IdentifySigned(std::string_view secret) const;

  const Coordinator* coordinator_;
  std::string admin_hash_;
  std::string agent_hash_;
  std::string key_;
};

}  // namespace ballast
