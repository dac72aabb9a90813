#include "server/core/tokens.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/core/rules.h"

namespace ballast {
namespace {

constexpr size_t kMostTokens = 10'000;

absl::Status Validate(const v1::Token& token) {
  const std::string& name = token.name();
  if (name.empty() || name.size() > 64 || !std::ranges::all_of(name, [](char letter) {
        return absl::ascii_isalnum(letter) || absl::StrContains("._@-", letter);
      })) {
    return absl::InvalidArgumentError("name: must be 1 to 64 letters, digits and . _ @ -");
  }
  if (token.role() < v1::ROLE_ADMIN || token.role() > v1::ROLE_AGENT) {
    return absl::InvalidArgumentError("role: must be admin, user, viewer or agent");
  }
  if ((token.has_max_slots() || token.has_max_priority()) && token.role() != v1::ROLE_USER) {
    return absl::InvalidArgumentError("only a user's token can cap slots or priority");
  }
  if (token.has_max_slots() && token.max_slots() < 1) {
    return absl::InvalidArgumentError("max_slots: must be at least 1");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const AddToken& request, Draft& draft) {
  if (absl::Status invalid = Validate(request.token); !invalid.ok()) return invalid;
  const std::string& name = request.token.name();
  if (name == kAdminName) {
    return absl::AlreadyExistsError("admin is the name of the coordinator's --token-file");
  }
  const TokenRecord* earlier = draft.cluster().token(name);
  if (earlier != nullptr && !earlier->token().revoked()) {
    return absl::AlreadyExistsError(
        absl::StrFormat("there is a token named %s. To replace it, revoke it first", name));
  }
  if (earlier == nullptr && draft.cluster().tokens().size() >= kMostTokens) {
    return absl::ResourceExhaustedError("there are 10,000 tokens, which is the limit");
  }
  TokenRecord& record = draft.change().tokens[name];
  record.set_hash(request.hash);
  *record.mutable_token() = request.token;
  record.mutable_token()->clear_revoked();
  *record.mutable_token()->mutable_create_time() = ToTimestamp(draft.now());
  return absl::OkStatus();
}

absl::Status Handle(const v1::RevokeTokenRequest& request, Draft& draft) {
  const TokenRecord* record = draft.cluster().token(request.name());
  if (record == nullptr) {
    return absl::NotFoundError(absl::StrFormat(
        "`ballast token list` has no \"%s\". To replace a token that the coordinator reads from a "
        "file, change the file and restart it",
        request.name().substr(0, 64)));
  }
  (draft.change().tokens[request.name()] = *record).mutable_token()->set_revoked(true);
  return absl::OkStatus();
}

std::optional<int> SlotCap(const Cluster& cluster, const std::string& owner) {
  const TokenRecord* record = cluster.token(owner);
  if (record == nullptr || !record->token().has_max_slots()) return std::nullopt;
  return record->token().max_slots();
}

std::string DescribeCap(const std::string& owner, int cap) {
  return absl::StrCat(owner, "'s token allows at most ", Count(cap, "slot"));
}

std::string WhyOverCap(const Cluster& cluster, const JobRecord& job) {
  const std::optional<int> cap = SlotCap(cluster, job.owner());
  if (!cap || FewestWorkers(job) <= *cap) return "";
  if (job.memory_floor() <= *cap) {
    return absl::StrFormat("workers: %s. Lower workers.min, or raise the token's --max-slots",
                           DescribeCap(job.owner(), *cap));
  }
  return absl::StrFormat("the job %s, and %s. Raise the token's --max-slots, or resume with %s",
                         DescribeMemoryFloor(job), DescribeCap(job.owner(), *cap),
                         SettingsThatSaveMemory(job));
}

absl::Status CheckCaps(const JobRecord& job, Draft& draft) {
  const TokenRecord* record = draft.cluster().token(job.owner());
  if (record == nullptr) return absl::OkStatus();
  const v1::Token& token = record->token();
  if (token.has_max_priority() && job.spec().priority() > token.max_priority()) {
    return absl::PermissionDeniedError(absl::StrFormat("priority: %s's token allows at most %d",
                                                       job.owner(), token.max_priority()));
  }
  if (!token.has_max_slots() || MostWorkers(job) <= token.max_slots()) return absl::OkStatus();
  if (const std::string why = WhyOverCap(draft.cluster(), job); !why.empty()) {
    return absl::PermissionDeniedError(why);
  }
  draft.Note(job, DescribeCap(job.owner(), token.max_slots()));
  return absl::OkStatus();
}

}  // namespace ballast
