// The commands that set up a user's editor and shell.

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <google/protobuf/descriptor.pb.h>
#include <nlohmann/json.hpp>

#include <iostream>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/client.h"
#include "common/files.h"
#include "common/proto.h"

namespace ballast {

// By name, what is in texts/, and spec.descriptors. The build puts them into the program.
std::map<std::string_view, std::string_view> CliFiles();

namespace cli {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Json = nlohmann::ordered_json;

Json SchemaOf(const Descriptor& type);

template <typename Element>
void AddDescription(const Element& element, Json& schema) {
  google::protobuf::SourceLocation place;
  if (!element.GetSourceLocation(&place) || place.leading_comments.empty()) return;
  schema["description"] =
      absl::StrReplaceAll(absl::StripAsciiWhitespace(place.leading_comments), {{"\n", ""}});
}

Json SchemaOfValue(const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return SchemaOf(*field.message_type());
    case FieldDescriptor::CPPTYPE_ENUM: {
      Json names;
      for (int i = 1; i < field.enum_type()->value_count(); ++i) {
        names.push_back(ShortName(*field.enum_type()->value(i)));
      }
      return {{"enum", names}};
    }
    case FieldDescriptor::CPPTYPE_STRING:
      return {{"type", {"string", "number", "boolean"}}};
    case FieldDescriptor::CPPTYPE_BOOL:
      return {{"type", "boolean"}};
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return {{"type", "number"}};
    default:
      return {{"type", "integer"}};
  }
}

Json SchemaOfField(const FieldDescriptor& field) {
  if (field.is_map()) {
    return {{"type", "object"},
            {"additionalProperties", SchemaOfValue(*field.message_type()->map_value())}};
  }
  Json schema = SchemaOfValue(field);
  if (field.is_repeated()) schema = {{"type", "array"}, {"items", schema}};
  // The short forms that SpecReader takes.
  if (field.name() == "workers") {
    schema["type"] = {"object", "integer", "string"};
    schema["pattern"] = "^[0-9]+(:[0-9]+)?$";
  } else if (field.name() == "init_from" || field.name() == "keep_best" ||
             (field.is_repeated() && field.type() == FieldDescriptor::TYPE_STRING)) {
    schema["type"] = Json::array({schema["type"], "string"});
  }
  return schema;
}

Json SchemaOf(const Descriptor& type) {
  Json schema = {{"type", "object"}, {"additionalProperties", false}};
  AddDescription(type, schema);
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    AddDescription(field, schema["properties"][field.name()] = SchemaOfField(field));
  }
  return schema;
}

bool NeedsNoQuotes(const std::string& word) {
  return std::ranges::all_of(word, [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("._-", letter);
  });
}

}  // namespace

absl::Status Init(const Arguments& arguments) {
  const std::string path = arguments.file.empty() ? "job.yaml" : arguments.file;
  RETURN_IF_ERROR(OpenFile(path, O_WRONLY | O_CREAT | O_EXCL).status());
  RETURN_IF_ERROR(WriteFileAtomically(path, CliFiles().at("job.yaml")));
  Say(absl::StrCat("wrote ", path, ". Edit it, and then: ballast run ", path));
  return absl::OkStatus();
}

absl::Status Schema(const Arguments& /*arguments*/) {
  google::protobuf::FileDescriptorSet files;
  if (!files.ParseFromString(CliFiles().at("spec.descriptors"))) {
    return absl::InternalError("this program is damaged");
  }
  google::protobuf::DescriptorPool pool;
  Json schema = {{"$schema", "http://json-schema.org/draft-07/schema#"},
                 {"title", "A Ballast job"},
                 {"patternProperties", {{"^x-", Json::object()}}}};
  schema.update(SchemaOf(*pool.BuildFile(files.file(0))->FindMessageTypeByName("JobSpec")));
  std::cout << schema.dump(2) << '\n';
  return absl::OkStatus();
}

absl::Status Completion(const Arguments& arguments) {
  std::cout << CliFiles().at("completion." + arguments.shell);
  return absl::OkStatus();
}

std::vector<std::string> NamesToComplete(bool nodes) {
  const Client client = Client::FromEnvironment();
  std::set<std::string> names;
  if (nodes) {
    const auto list = client.Nodes().value_or(v1::ListNodesResponse());
    for (const v1::Node& node : list.nodes()) names.insert(node.name());
  } else {
    const auto list = client.PageOfJobs({}).value_or(v1::ListJobsResponse());
    for (const v1::Job& job : list.jobs())
      names.insert(NeedsNoQuotes(job.name()) ? job.name() : job.id());
  }
  std::erase_if(names, std::not_fn(NeedsNoQuotes));
  return {names.begin(), names.end()};
}

}  // namespace cli
}  // namespace ballast
