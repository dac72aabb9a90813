#include "client/job_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/yaml.h>

#include "client/scalars.h"
#include "client/spec_reader.h"
#include "client/yaml_text.h"
#include "common/files.h"
#include "common/status.h"
#include "spec/validate.h"

namespace ballast {
namespace {

using Field = SpecReader::Field;
using Message = SpecReader::Message;

// The spec's maps are from strings to strings.
void SetMapEntry(Message& message, const Field& field, const std::string& key,
                 const std::string& value) {
  auto* const spec = google::protobuf::DynamicCastMessage<v1::JobSpec>(&message);
  google::protobuf::Map<std::string, std::string>* map = nullptr;
  if (spec == nullptr) {
    map = google::protobuf::DynamicCastMessage<v1::InitFrom>(message).mutable_rename();
  } else {
    map = field.name() == "env" ? spec->mutable_env() : spec->mutable_node_selector();
  }
  (*map)[key] = value;
  if (value == "null") map->erase(key);
}

}  // namespace

JobFile::JobFile(v1::JobSpec spec)
    : spec_(std::move(spec)), reader_(std::make_unique<SpecReader>()) {}
JobFile::JobFile(JobFile&&) noexcept = default;
JobFile::~JobFile() = default;

absl::Status JobFile::Load(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxSpecBytes));
  return Parse(text, path);
}

absl::Status JobFile::Parse(const std::string& text, const std::string& source) {
  ASSIGN_OR_RETURN(const YAML::Node root, ParseYaml(text, source));
  if (root.IsNull()) return absl::InvalidArgumentError(source + " is empty");
  reader_->SetSource(source, /*has_lines=*/true);
  reader_->Remember("", root);
  RETURN_IF_ERROR(ExplainFailedRead(reader_->ReadMessage(root, spec_, ""), text, source));
  ExpandHomes();
  return absl::OkStatus();
}

absl::Status JobFile::Set(const std::string& assignment, const std::string& source) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    return absl::InvalidArgumentError(source + " takes FIELD=VALUE, not " + assignment);
  }
  const std::string path = assignment.substr(0, equals);
  const std::string value = assignment.substr(equals + 1);
  reader_->SetSource(source, /*has_lines=*/false);
  reader_->Remember(path, YAML::Node());

  Message* message = &spec_;
  std::string rest = path;
  const auto next_name = [&rest] {
    std::pair<std::string, std::string> split = absl::StrSplit(rest, absl::MaxSplits('.', 1));
    rest = std::move(split.second);
    return split.first;
  };
  ASSIGN_OR_RETURN(const Field* field, reader_->FindField(*message, next_name(), path));
  while (!rest.empty()) {
    const auto& reflection = *message->GetReflection();
    if (field->is_map()) {
      SetMapEntry(*message, *field, rest, value);
      return absl::OkStatus();
    }
    if (field->message_type() == nullptr) return reader_->Error(path, "goes past a plain value");
    int index = 0;
    if (field->is_repeated() && (!absl::SimpleAtoi(next_name(), &index) || index < 0 ||
                                 index >= reflection.FieldSize(*message, field))) {
      return reader_->Error(path, "needs the index of an item that exists");
    }
    message = field->is_repeated() ? reflection.MutableRepeatedMessage(message, field, index)
                                   : reflection.MutableMessage(message, field);
    ASSIGN_OR_RETURN(field, reader_->FindField(*message, next_name(), path));
  }
  const bool text = field->cpp_type() == Field::CPPTYPE_STRING && !field->is_repeated();
  ASSIGN_OR_RETURN(const YAML::Node node,
                   text&& value != "null" ? YAML::Node(value) : ParseYaml(value, source));
  RETURN_IF_ERROR(reader_->ReadField(node, *message, *field, path));
  if (path == "workdir") spec_.clear_workdir_digest();  // So that it is packed anew.
  ExpandHomes();
  return absl::OkStatus();
}

void JobFile::ExpandHomes() {
  for (std::string& word : *spec_.mutable_command()) word = ExpandHome(word);
  spec_.set_workdir(ExpandHome(spec_.workdir()));
  if (spec_.training().has_init_from()) {
    v1::InitFrom& from = *spec_.mutable_training()->mutable_init_from();
    from.set_path(ExpandHome(from.path()));
  }
  if (!spec_.checkpoint().store().empty()) {
    spec_.mutable_checkpoint()->set_store(ExpandHome(spec_.checkpoint().store()));
  }
}

absl::StatusOr<v1::JobSpec> JobFile::Validated() const {
  const absl::Status status = ValidateSpec(spec_);
  if (status.ok()) return spec_;
  const std::string place = reader_->PlaceOf(FieldOf(status));
  return place.empty() ? status : Annotate(status, place);
}

}  // namespace ballast
