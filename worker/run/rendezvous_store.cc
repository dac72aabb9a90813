#include "worker/run/rendezvous_store.h"

#include <algorithm>

namespace ballast {
namespace {

class RendezvousStore final : public c10d::Store {
 public:
  RendezvousStore(const CoordinatorClient& coordinator, int64_t generation,
                  std::shared_ptr<Cancellation> cancellation)
      : coordinator_(coordinator),
        generation_(generation),
        cancellation_(std::move(cancellation)) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<RendezvousStore>(coordinator_, generation_, cancellation_);
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    v1::RendezvousRequest request;
    request.set_set(std::string(value.begin(), value.end()));
    Call(key, request);
  }

  std::vector<uint8_t> get(const std::string& key) override {
    v1::RendezvousRequest request;
    request.set_get_waiting(true);
    v1::RendezvousResponse response;
    while (!response.has_value()) response = Call(key, request);
    return {response.value().begin(), response.value().end()};
  }

  int64_t add(const std::string& key, int64_t value) override {
    v1::RendezvousRequest request;
    request.set_add(value);
    return std::stoll(Call(key, request).value());
  }

  bool check(const std::vector<std::string>& keys) override {
    v1::RendezvousRequest request;
    request.set_get_waiting(false);
    return std::ranges::all_of(keys,
                               [&](const auto& key) { return Call(key, request).has_value(); });
  }

  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

  // Keys go with their generation.
  bool deleteKey(const std::string& /*key*/) override { return false; }
  int64_t getNumKeys() override { TORCH_CHECK_NOT_IMPLEMENTED(false, "this store counts no keys"); }

 private:
  v1::RendezvousResponse Call(const std::string& key, v1::RendezvousRequest request) const {
    request.set_generation(generation_);
    request.set_name(key);
    cancellation_->ThrowIfCancelled();
    absl::StatusOr<v1::RendezvousResponse> response = coordinator_.Rendezvous(request);
    // The store does not survive the coordinator, so a retry would find it empty.
    if (!response.ok()) throw GroupBroken(std::string(response.status().message()));
    return *std::move(response);
  }

  const CoordinatorClient& coordinator_;
  int64_t generation_;
  std::shared_ptr<Cancellation> cancellation_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> NewRendezvousStore(const CoordinatorClient& coordinator,
                                                   const Membership& membership) {
  return c10::make_intrusive<RendezvousStore>(coordinator, membership.generation.number(),
                                              membership.cancellation);
}

}  // namespace ballast
