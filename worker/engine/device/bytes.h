// The encoding of what workers of one build send each other. It is never stored.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace ballast {

// A struct takes part by having `template <typename Io> void Fields(Io& io)` that calls
// io(members...).
class ByteWriter {
 public:
  explicit ByteWriter(std::string& bytes) : bytes_(bytes) {}

  template <typename... Values>
  void operator()(Values&... values) {
    (Put(values), ...);
  }

 private:
  template <typename Value>
  void Put(const Value& value) {
    // A map's pair may be trivially copyable, but it is read in two parts.
    if constexpr (requires { value.first, value.second; }) {
      Put(value.first);
      Put(value.second);
    } else if constexpr (std::is_trivially_copyable_v<Value>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<Value, std::string>) {
      Put(value.size());
      bytes_ += value;
    } else if constexpr (requires { value.size(); }) {
      Put(static_cast<uint32_t>(value.size()));
      for (const typename Value::value_type& item : value) Put(item);
    } else {
      const_cast<Value&>(value).Fields(*this);
    }
  }

  std::string& bytes_;
};

class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  template <typename... Values>
  void operator()(Values&... values) {
    ((values = Get<Values>()), ...);
  }

  template <typename Value>
  Value Get() {
    Value value{};
    if constexpr (std::is_trivially_copyable_v<Value>) {
      Take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<Value, std::string>) {
      value = Take(Get<size_t>());
    } else if constexpr (requires { typename Value::mapped_type; }) {
      for (auto count = Get<uint32_t>(); count > 0; --count) {
        auto& mapped = value[Get<typename Value::key_type>()];
        mapped = Get<typename Value::mapped_type>();
      }
    } else if constexpr (requires { value.size(); }) {
      for (auto count = Get<uint32_t>(); count > 0; --count) {
        value.push_back(Get<typename Value::value_type>());
      }
    } else {
      value.Fields(*this);
    }
    return value;
  }

 private:
  std::string_view Take(size_t size) {
    if (rest_.size() < size) throw std::runtime_error("a peer's message is cut short");
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  std::string_view rest_;
};

template <typename Value>
std::string Encode(const Value& value) {
  std::string bytes;
  ByteWriter writer(bytes);
  writer(value);
  return bytes;
}

template <typename Value>
std::vector<Value> DecodeEach(const std::vector<std::string>& messages) {
  std::vector<Value> values;
  values.reserve(messages.size());
  for (const std::string& message : messages) values.push_back(ByteReader(message).Get<Value>());
  return values;
}

}  // namespace ballast
