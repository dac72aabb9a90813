#include "worker/run/rendezvous_store.h"

#include <algorithm>

namespace ballast {
namespace {

class RendezvousStore final : public c10d::Store {
 public:
  RendezvousStore(const Link& link, int64_t generation, std::shared_ptr<Alarm> alarm)
      : link_(link), generation_(generation), alarm_(std::move(alarm)) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<RendezvousStore>(link_, generation_, alarm_);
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
    alarm_->ThrowIfRaised();
    absl::StatusOr<v1::RendezvousResponse> response = link_.Rendezvous(request);
    // The store does not survive the coordinator, so a retry would find it empty.
    if (!response.ok()) throw GroupBroken(std::string(response.status().message()));
    return *std::move(response);
  }

  const Link& link_;
  int64_t generation_;
  std::shared_ptr<Alarm> alarm_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> NewRendezvousStore(const Link& link, const Membership& membership) {
  return c10::make_intrusive<RendezvousStore>(link, membership.generation.number(),
                                              membership.alarm);
}

}  // namespace ballast
