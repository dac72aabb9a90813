#include "server/rpc/paging.h"

#include <absl/strings/numbers.h>

#include "common/status.h"

namespace ballast {

absl::StatusOr<int> PageSize(int requested) {
  if (requested < 0) return absl::InvalidArgumentError("page_size: must not be negative");
  return requested == 0 ? 100 : std::min(requested, 10000);
}

absl::StatusOr<Page> ParsePage(int size, const std::string& token, int64_t first) {
  Page page{.after = first};
  ASSIGN_OR_RETURN(page.size, PageSize(size));
  if (!token.empty() && !absl::SimpleAtoi(token, &page.after)) {
    return absl::InvalidArgumentError("page_token: is not one that this server gave");
  }
  return page;
}

}  // namespace ballast
