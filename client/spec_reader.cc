#include "client/spec_reader.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/yaml.h>

#include "ballast/v1/spec.pb.h"
#include "client/scalars.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

using Field = SpecReader::Field;
using Message = SpecReader::Message;

constexpr int kMaxMergeDepth = 16;
constexpr char kTooManyValues[] = "expands past the limit of 100,000 values";
constexpr char kStrayNoBreakSpace[] =
    "has a no-break space, as from a web page. Write a plain one, or put the text in quotes";

std::string Join(const std::string& path, std::string_view name) {
  return absl::StrCat(path, path.empty() ? "" : ".", name);
}

// YAML takes a no-break space for text, so one that was meant as indentation, or to follow a dash
// or a colon, makes a value of that and of the lines after it. Only unquoted text has the tag "?".
bool HasStrayNoBreakSpace(const YAML::Node& node) {
  if (!node.IsScalar() || node.Tag() != "?") return false;
  return std::ranges::any_of(
      std::array{" \u00a0", " -\u00a0", ":\u00a0"},
      [text = " " + node.Scalar()](const char* sign) { return absl::StrContains(text, sign); });
}

absl::StatusOr<int> ParseChoice(const Field& field, const std::string& text) {
  std::vector<std::string> choices;
  for (int i = 1; i < field.enum_type()->value_count(); ++i) {
    const auto& value = *field.enum_type()->value(i);
    choices.push_back(ShortName(value));
    if (absl::EqualsIgnoreCase(text, choices.back()) || text == value.name()) return value.number();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "must be one of %s, not \"%s\"", absl::StrJoin(choices, ", "), text.substr(0, 60)));
}

absl::Status SetScalar(const std::string& text, Message& message, const Field& field) {
  const auto& reflection = *message.GetReflection();
  switch (field.cpp_type()) {
    case Field::CPPTYPE_STRING:
      if (text != ValidUtf8(text))
        return absl::InvalidArgumentError("is not UTF-8; save it as UTF-8");
      field.is_repeated() ? reflection.AddString(&message, &field, text)
                          : reflection.SetString(&message, &field, text);
      break;
    case Field::CPPTYPE_DOUBLE: {
      ASSIGN_OR_RETURN(const double number, ParseNumber(text));
      field.is_repeated() ? reflection.AddDouble(&message, &field, number)
                          : reflection.SetDouble(&message, &field, number);
      break;
    }
    case Field::CPPTYPE_INT32: {
      ASSIGN_OR_RETURN(const int64_t integer, ParseInteger(text));
      if (!std::in_range<int32_t>(integer)) return absl::InvalidArgumentError("is out of range");
      reflection.SetInt32(&message, &field, static_cast<int32_t>(integer));
      break;
    }
    case Field::CPPTYPE_INT64: {
      ASSIGN_OR_RETURN(const int64_t integer, ParseInteger(text));
      reflection.SetInt64(&message, &field, integer);
      break;
    }
    case Field::CPPTYPE_BOOL: {
      ASSIGN_OR_RETURN(const bool truth, ParseBoolean(text));
      reflection.SetBool(&message, &field, truth);
      break;
    }
    default: {
      ASSIGN_OR_RETURN(const int choice, ParseChoice(field, text));
      reflection.SetEnumValue(&message, &field, choice);
    }
  }
  return absl::OkStatus();
}

// Every field's path under `type`, by its last name.
void ListPaths(const google::protobuf::Descriptor& type, const std::string& path,
               std::map<std::string, std::string>& paths) {
  for (int i = 0; i < type.field_count(); ++i) {
    const Field& field = *type.field(i);
    paths.emplace(field.name(), Join(path, field.name()));
    if (field.message_type() != nullptr && !field.is_repeated()) {
      ListPaths(*field.message_type(), Join(path, field.name()), paths);
    }
  }
}

}  // namespace

void SpecReader::SetSource(std::string source, bool has_lines) {
  source_ = std::move(source);
  has_lines_ = has_lines;
}

void SpecReader::Remember(const std::string& path, const YAML::Node& node) {
  places_[path] = has_lines_ ? absl::StrCat(source_, ":", node.Mark().line + 1) : source_;
}

std::string SpecReader::PlaceOf(std::string path) const {
  while (!path.empty() && !places_.contains(path)) {
    const size_t dot = path.rfind('.');
    path.resize(dot == std::string::npos ? 0 : dot);
  }
  return places_.contains(path) ? places_.at(path) : "";
}

absl::Status SpecReader::Error(const std::string& path, std::string_view problem) const {
  const std::string place = PlaceOf(path);
  return absl::InvalidArgumentError(absl::StrCat(place.empty() ? source_ : place, ": ",
                                                 path.empty() ? "" : path + ": ", problem));
}

absl::StatusOr<const Field*> SpecReader::FindField(const Message& message, const std::string& name,
                                                   const std::string& path) const {
  const auto& type = *message.GetDescriptor();
  std::vector<std::string> names;
  for (int i = 0; i < type.field_count(); ++i) {
    const Field* field = type.field(i);
    if (name == field->name() || name == field->json_name()) return field;
    names.emplace_back(field->name());
  }
  // Inside braces, "lr: 0,01" reads as "lr: 0" and a key "01".
  if (!name.empty() && absl::ascii_isdigit(name[0])) {
    return Error(path, "is not a field. Write numbers with a decimal point and no commas");
  }
  std::map<std::string, std::string> elsewhere;
  ListPaths(*v1::JobSpec::descriptor(), "", elsewhere);
  const std::string guess = elsewhere.contains(name) ? elsewhere[name] : Nearest(name, names);
  return Error(path, guess.empty()
                         ? "unknown field. The fields here are " + absl::StrJoin(names, ", ")
                         : "unknown field. Did you mean " + guess + "?");
}

absl::StatusOr<SpecReader::Entries> SpecReader::EntriesOf(const YAML::Node& node,
                                                          const std::string& path, int depth) {
  if (!node.IsMap()) return Error(path, "must be a mapping, such as {name: value}");
  if (depth > kMaxMergeDepth) return Error(path, "has merges nested past the limit of 16");
  Entries entries;
  std::vector<YAML::Node> bases;
  std::set<std::string> seen;
  for (const auto& entry : node) {
    if (--values_left_ < 0) return Error(path, kTooManyValues);
    if (!entry.first.IsScalar()) return Error(path, "has a key that is not a name");
    const std::string& key = entry.first.Scalar();
    if (!seen.insert(key).second) {
      Remember(Join(path, key), entry.first);
      return Error(Join(path, key), "is given twice");
    }
    if (key != "<<") {
      entries.emplace_back(entry.first, entry.second);
    } else if (entry.second.IsSequence()) {
      for (const YAML::Node& base : entry.second) bases.push_back(base);
    } else {
      bases.push_back(entry.second);
    }
  }
  for (const YAML::Node& base : bases) {
    if (--values_left_ < 0) return Error(path, kTooManyValues);
    ASSIGN_OR_RETURN(const Entries inherited, EntriesOf(base, path, depth + 1));
    for (const auto& entry : inherited) {
      if (seen.insert(entry.first.Scalar()).second) entries.push_back(entry);
    }
  }
  return entries;
}

absl::Status SpecReader::ReadMessage(const YAML::Node& node, Message& message,
                                     const std::string& path) {
  if (node.IsScalar() && message.GetDescriptor() == v1::WorkerRange::descriptor()) {
    return ReadWorkerCount(node.Scalar(), message, path);
  }
  // A path, or a metric's name, may stand for the whole.
  const auto* type = message.GetDescriptor();
  if (node.IsScalar() &&
      (type == v1::InitFrom::descriptor() || type == v1::KeepBest::descriptor())) {
    return ReadValue(node, message, *type->field(0), path);
  }
  ASSIGN_OR_RETURN(const Entries entries, EntriesOf(node, path));
  for (const auto& [key, value] : entries) {
    // Room for anchors that are no field, as Compose files have.
    if (path.empty() && key.Scalar().starts_with("x-")) continue;
    const std::string child = Join(path, key.Scalar().substr(0, 100));
    Remember(child, key);
    ASSIGN_OR_RETURN(const Field* field, FindField(message, key.Scalar(), child));
    if (const auto* oneof = field->real_containing_oneof(); oneof != nullptr && !value.IsNull()) {
      if (const Field* rival = message.GetReflection()->GetOneofFieldDescriptor(message, oneof)) {
        return Error(child, absl::StrCat("cannot be given together with ", rival->name()));
      }
    }
    RETURN_IF_ERROR(ReadField(value, message, *field, child));
  }
  return absl::OkStatus();
}

absl::Status SpecReader::ReadWorkerCount(const std::string& text, Message& range,
                                         const std::string& path) const {
  const std::vector<std::string> ends = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const auto& type = *range.GetDescriptor();
  if (!SetScalar(ends.front(), range, *type.FindFieldByName("min")).ok() ||
      !SetScalar(ends.back(), range, *type.FindFieldByName("max")).ok()) {
    return Error(path, absl::StrFormat("must be N, MIN:MAX or {min: MIN, max: MAX}, not \"%s\"",
                                       text.substr(0, 60)));
  }
  return absl::OkStatus();
}

absl::Status SpecReader::ReadField(const YAML::Node& node, Message& message, const Field& field,
                                   const std::string& path) {
  message.GetReflection()->ClearField(&message, &field);
  if (node.IsNull()) return absl::OkStatus();
  if (field.is_map()) return ReadMap(node, message, field, path);
  if (field.is_repeated() && node.IsSequence()) {
    int index = 0;
    for (const YAML::Node& item : node) {
      const std::string child = Join(path, absl::StrCat(index++));
      Remember(child, item);
      RETURN_IF_ERROR(ReadValue(item, message, field, child));
    }
    return absl::OkStatus();
  }
  if (field.name() != "command" || !node.IsScalar()) return ReadValue(node, message, field, path);
  if (HasStrayNoBreakSpace(node)) return Error(path, kStrayNoBreakSpace);
  const absl::StatusOr<std::vector<std::string>> words = SplitCommand(node.Scalar());
  if (!words.ok()) return Error(path, words.status().message());
  for (const std::string& word : *words) {
    RETURN_IF_ERROR(ReadValue(YAML::Node(word), message, field, path));
  }
  return absl::OkStatus();
}

absl::Status SpecReader::ReadMap(const YAML::Node& node, Message& message, const Field& field,
                                 const std::string& path) {
  ASSIGN_OR_RETURN(const Entries entries, EntriesOf(node, path));
  for (const auto& [key, value] : entries) {
    const std::string child = Join(path, key.Scalar());
    Remember(child, key);
    Message& entry = *message.GetReflection()->AddMessage(&message, &field);
    RETURN_IF_ERROR(ReadValue(key, entry, *field.message_type()->map_key(), child));
    RETURN_IF_ERROR(ReadValue(value, entry, *field.message_type()->map_value(), child));
  }
  return absl::OkStatus();
}

absl::Status SpecReader::ReadValue(const YAML::Node& node, Message& message, const Field& field,
                                   const std::string& path) {
  values_left_ -= 1 + (node.IsScalar() ? static_cast<int>(node.Scalar().size() / 64) : 0);
  if (values_left_ < 0) return Error(path, kTooManyValues);
  const auto& reflection = *message.GetReflection();
  if (field.message_type() != nullptr) {
    return ReadMessage(node,
                       field.is_repeated() ? *reflection.AddMessage(&message, &field)
                                           : *reflection.MutableMessage(&message, &field),
                       path);
  }
  if (!node.IsScalar()) return Error(path, "must be a single value. Put text in quotes");
  if (HasStrayNoBreakSpace(node)) return Error(path, kStrayNoBreakSpace);
  const absl::Status status = SetScalar(node.Scalar(), message, field);
  return status.ok() ? status : Error(path, status.message());
}

}  // namespace ballast
