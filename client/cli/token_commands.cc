// The commands that hand out access.

#include <absl/strings/ascii.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/client.h"
#include "common/proto.h"
#include "common/text.h"

namespace ballast::cli {

absl::Status CreateToken(const Arguments& arguments) {
  v1::Token token;
  token.set_name(ValidUtf8(arguments.name));
  v1::Role role{};
  if (v1::Role_Parse("ROLE_" + absl::AsciiStrToUpper(arguments.role), &role)) token.set_role(role);
  if (arguments.max_slots) token.set_max_slots(*arguments.max_slots);
  if (arguments.max_priority) token.set_max_priority(*arguments.max_priority);
  ASSIGN_OR_RETURN(const auto made, Client::FromEnvironment().CreateToken(token));
  if (arguments.json) return PrintJson(made);
  Say("keep this token: it cannot be shown again");
  Print(made.secret());
  return absl::OkStatus();
}

absl::Status ListTokens(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto list, Client::FromEnvironment().Tokens());
  if (arguments.json) return PrintJson(list);
  Table table({"NAME", "ROLE", "MAX SLOTS", "MAX PRIORITY", "CREATED", "STATE"});
  for (const v1::Token& token : list.tokens()) {
    table.Add({token.name(), ShortName(token.role()),
               token.has_max_slots() ? absl::StrCat(token.max_slots()) : "-",
               token.has_max_priority() ? absl::StrCat(token.max_priority()) : "-",
               AgeText(token.create_time()),
               token.revoked() ? Cell("revoked", Style::kFaint) : Cell("valid")});
  }
  table.Print();
  return absl::OkStatus();
}

absl::Status RevokeToken(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Token token,
                   Client::FromEnvironment().RevokeToken(ValidUtf8(arguments.name)));
  if (arguments.json) return PrintJson(token);
  Print(absl::StrCat("revoked ", token.name(), "; any jobs of theirs go on"));
  return absl::OkStatus();
}

absl::Status Dashboard(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto link, Client::FromEnvironment().DashboardLink());
  if (arguments.json) return PrintJson(link);
  Say("whoever has this link can see all jobs and their logs until " +
      TimeText(link.expire_time()));
  Print(link.url());
  return absl::OkStatus();
}

}  // namespace ballast::cli
