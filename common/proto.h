#pragma once

#include <absl/time/time.h>
#include <google/protobuf/message.h>
#include <google/protobuf/timestamp.pb.h>

#include <algorithm>
#include <string>

#include "common/contains.h"

namespace ballast {

google::protobuf::Timestamp ToTimestamp(absl::Time time);

// An unset timestamp is the epoch, so it reads as a time long past.
absl::Time FromTimestamp(const google::protobuf::Timestamp& timestamp);

// Indented JSON with the proto's field names. With `all_fields`, empty and zero ones are printed
// too.
std::string ToJson(const google::protobuf::Message& message, bool all_fields = true);

// Equal messages give equal bytes, whatever the order of their maps.
std::string CanonicalBytes(const google::protobuf::Message& message);

// The name that users write for an enum value: "float32" for PRECISION_FLOAT32.
std::string ShortName(const google::protobuf::EnumValueDescriptor& value);

template <typename Enum>
std::string ShortName(Enum value) {
  const auto* known = google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(value);
  return known != nullptr ? ShortName(*known) : std::to_string(value);
}

template <typename Repeated, typename Predicate>
void EraseIf(Repeated& field, Predicate predicate) {
  field.erase(std::remove_if(field.begin(), field.end(), predicate), field.end());
}

}  // namespace ballast
