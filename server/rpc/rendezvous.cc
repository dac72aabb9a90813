#include "server/rpc/rendezvous.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

namespace ballast {

absl::StatusOr<v1::RendezvousResponse> RendezvousStores::Apply(
    const v1::RendezvousRequest& request) {
  const absl::MutexLock lock(mutex_);
  Store& store = stores_[request.key().job_id()];
  if (request.generation() < store.generation) {
    return absl::FailedPreconditionError("the generation has been superseded");
  }
  if (request.generation() > store.generation) store = {.generation = request.generation()};

  if (!request.has_get_waiting()) {
    store.bytes_written += request.ByteSizeLong();
    if (store.bytes_written > kMostBytes) {
      return absl::ResourceExhaustedError("a generation may write 64 MiB to its rendezvous store");
    }
  }
  if (request.has_set()) store.values[request.name()] = request.set();
  if (request.has_add()) {
    std::string& text = store.values.try_emplace(request.name(), "0").first->second;
    int64_t counter = 0;
    if (!absl::SimpleAtoi(text, &counter) ||
        __builtin_add_overflow(counter, request.add(), &counter)) {
      return absl::InvalidArgumentError(request.name() + " is not a counter");
    }
    text = absl::StrCat(counter);
  }
  v1::RendezvousResponse response;
  const auto found = store.values.find(request.name());
  if (found != store.values.end() && !request.has_set()) response.set_value(found->second);
  return response;
}

}  // namespace ballast
