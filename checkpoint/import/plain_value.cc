#include "checkpoint/import/plain_value.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include <cmath>

#include "checkpoint/import/torch_tensor.h"
#include "checkpoint/torch_types.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

using nlohmann::json;
using pickle::Value;
using enum Value::Kind;
using enum Value::Variant;

// A dict takes three of the 100 levels that a checkpoint's JSON may have.
constexpr int kMaxDepth = 30;

absl::Status NeedsCode(std::string_view name) {
  return absl::InvalidArgumentError(absl::StrCat("holds ", name.empty() ? "an object" : "a ", name,
                                                 ", which only pickled code could rebuild"));
}

json Bytes(std::string_view bytes) { return {{"bytes", absl::Base64Escape(bytes)}}; }

// From text in which each character stands for a byte.
json Latin1Bytes(std::string_view utf8) {
  std::string bytes;
  for (size_t i = 0; i < utf8.size(); ++i) {
    const auto byte = static_cast<unsigned char>(utf8[i]);
    const bool pair = byte >= 0x80 && i + 1 < utf8.size();
    bytes += static_cast<char>(pair ? (byte << 6) | (utf8[++i] & 0x3f) : byte);
  }
  return Bytes(bytes);
}

absl::StatusOr<json> Text(const Value& value) {
  if (value.variant == kBytes) return Bytes(value.text);
  if (value.text == ValidUtf8(value.text)) return json(value.text);
  return absl::InvalidArgumentError("holds text that is not UTF-8");
}

absl::StatusOr<json> Dtype(std::string_view global) {
  std::string_view name = global;
  if (!absl::ConsumePrefix(&name, "torch.") || FindTorchType(name, &TorchType::name) == nullptr) {
    return NeedsCode(global);
  }
  return json{{"value", name}, {"torch", "dtype"}};
}

class Converter {
 public:
  explicit Converter(const PlainValueHooks& hooks) : hooks_(hooks) {}

  absl::StatusOr<json> Convert(const Value& value, int depth) const {
    if (depth > kMaxDepth) return absl::InvalidArgumentError("is nested past 30 levels");
    RETURN_IF_ERROR(hooks_.spend(8 + (value.text.size() / 4)));
    if (value.variant == kInexact) {
      return absl::InvalidArgumentError(
          "holds an integer past 64 bits, a frozenset, a bytearray or text of pickle's protocol 0");
    }
    switch (value.kind) {
      case kNone:
        return json();
      case kInteger:
        return value.variant == kBool ? json(value.integer != 0) : json(value.integer);
      case kFloat:
        return std::isfinite(value.real) ? json(value.real)
                                         : json{{"float", absl::StrCat(value.real)}};
      case kText:
        return Text(value);
      case kList:
        return List(value, value.variant, depth);
      case kDict:
        return Dict(value, "", depth);
      case kGlobal:
        return Dtype(value.text);
      default:
        return Call(value, depth);
    }
  }

 private:
  absl::StatusOr<json> List(const Value& list, Value::Variant variant, int depth) const {
    json items = json::array();
    for (const Value* item : list.items) {
      ASSIGN_OR_RETURN(items.emplace_back(), Convert(*item, depth + 1));
    }
    if (variant == kUsual) return items;
    return json{{variant == kSet ? "set" : "tuple", std::move(items)}};
  }

  absl::StatusOr<json> Dict(const Value& dict, std::string_view type, int depth) const {
    json result = {{"dict", json::array()}};
    if (!type.empty()) result["type"] = type;
    for (const auto& [key, value] : dict.entries) {
      json& entry = result["dict"].emplace_back();
      ASSIGN_OR_RETURN(entry[0], Convert(*key, depth + 1));
      ASSIGN_OR_RETURN(entry[1], Convert(*value, depth + 1));
    }
    return result;
  }

  // The calls by which pickle spells plain values.
  absl::StatusOr<json> Call(const Value& call, int depth) const {
    if (IsTensor(call)) {
      ASSIGN_OR_RETURN(const std::string name, hooks_.add_tensor(call));
      return json{{"tensor", name}};
    }
    const std::string_view callee = call.Callee();
    const Value* first = call.Argument(0);
    if (first == nullptr) {
      if (callee == "collections.OrderedDict") return Dict(call, "OrderedDict", depth);
      return callee == "__builtin__.bytes" ? Bytes("") : absl::StatusOr<json>(NeedsCode(callee));
    }
    if (callee == "collections.OrderedDict" && first->kind == kDict) {
      return Dict(*first, "OrderedDict", depth);
    }
    if (callee == "collections.Counter") return Dict(*first, "Counter", depth);
    if (callee == "__builtin__.set" || callee == "builtins.set") return List(*first, kSet, depth);
    if (callee == "torch.Size") return List(*first, kTuple, depth);
    if (callee == "_codecs.encode" && call.Argument(1) != nullptr &&
        call.Argument(1)->text == "latin1") {
      RETURN_IF_ERROR(hooks_.spend(first->text.size() / 4));
      return Latin1Bytes(first->text);
    }
    return NeedsCode(callee);
  }

  const PlainValueHooks& hooks_;
};

}  // namespace

absl::StatusOr<std::string> PlainValueJson(const Value& value, const PlainValueHooks& hooks) {
  ASSIGN_OR_RETURN(const json converted, Converter(hooks).Convert(value, 0));
  return converted.dump();
}

}  // namespace ballast
