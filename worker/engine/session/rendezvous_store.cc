#include "worker/engine/session/rendezvous_store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>

namespace ballast {
namespace {

class RendezvousStore final : public c10d::Store {
 public:
  explicit RendezvousStore(std::shared_ptr<Rendezvous> keys) : keys_(std::move(keys)) {}

  c10::intrusive_ptr<Store> clone() override { return c10::make_intrusive<RendezvousStore>(keys_); }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    keys_->Set(key, std::string(value.begin(), value.end()));
  }

  std::vector<uint8_t> get(const std::string& key) override {
    std::optional<std::string> value;
    while (!value) value = keys_->Get(key, /*wait=*/true);
    return {value->begin(), value->end()};
  }

  int64_t add(const std::string& key, int64_t value) override { return keys_->Add(key, value); }

  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(
        keys, [&](const auto& key) { return keys_->Get(key, /*wait=*/false).has_value(); });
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
  std::shared_ptr<Rendezvous> keys_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> NewRendezvousStore(std::shared_ptr<Rendezvous> rendezvous,
                                                   const std::string& prefix) {
  return c10::make_intrusive<c10d::PrefixStore>(
      prefix, c10::make_intrusive<RendezvousStore>(std::move(rendezvous)));
}

}  // namespace ballast
