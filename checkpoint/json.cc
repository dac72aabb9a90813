#include "checkpoint/json.h"

#include <nlohmann/json.hpp>

#include <set>

namespace ballast {
namespace {

using nlohmann::json;

constexpr int kMaxJsonDepth = 100;
constexpr size_t kMaxKeys = 1'000'000;

// A first pass that builds nothing.
class Vetting final : public json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return ++depth_ <= kMaxJsonDepth; }
  bool start_array(size_t) override { return ++depth_ <= kMaxJsonDepth; }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool key(string_t& name) override {
    return depth_ > 1 || (keys_.insert(name).second && keys_.size() <= kMaxKeys);
  }
  bool parse_error(size_t, const std::string&, const json::exception&) override { return false; }

 private:
  int depth_ = 0;
  std::set<std::string> keys_;
};

}  // namespace

absl::StatusOr<json> ParseJsonObject(std::string_view text) {
  Vetting vetting;
  json parsed = json::sax_parse(text, &vetting) ? json::parse(text, nullptr, false) : json();
  if (parsed.is_object()) return parsed;
  return absl::DataLossError(
      "its JSON is not valid, repeats a key, or is past the limit of 100 levels or 1,000,000 keys");
}

}  // namespace ballast
