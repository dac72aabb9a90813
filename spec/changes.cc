#include "spec/changes.h"

#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <google/protobuf/text_format.h>

#include <map>
#include <set>

#include "common/proto.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Fields = std::map<std::string, std::string>;

std::string ValueText(const Message& message, const FieldDescriptor& field) {
  const auto& reflection = *message.GetReflection();
  if (field.enum_type() != nullptr) return ShortName(*reflection.GetEnum(message, &field));
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  const auto print = [&](int index) {
    std::string text;
    printer.PrintFieldValueToString(message, &field, index, &text);
    return text;
  };
  if (!field.is_repeated()) return print(-1);
  std::vector<std::string> items(reflection.FieldSize(message, &field));
  for (int i = 0; i < std::ssize(items); ++i) items[i] = print(i);
  if (field.is_map()) std::ranges::sort(items);
  return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
}

void Flatten(const Message& message, const std::string& prefix, Fields& fields) {
  std::vector<const FieldDescriptor*> present;
  message.GetReflection()->ListFields(message, &present);
  for (const FieldDescriptor* field : present) {
    const std::string path = absl::StrCat(prefix, field->name());
    if (field->message_type() != nullptr && !field->is_repeated()) {
      Flatten(message.GetReflection()->GetMessage(message, field), path + ".", fields);
    } else {
      fields[path] = ValueText(message, *field);
    }
  }
}

bool AltersResult(std::string_view path, const v1::Training& training) {
  if (path == "command" || path == "env" || path == "workdir_digest") return true;
  if (!absl::ConsumePrefix(&path, "training.")) return false;
  if (path == "steps" || path == "epochs") return SpansTheRun(training.schedule());
  return path != "loader_workers" && path != "on_out_of_memory" && path != "sharding" &&
         path != "state_copies" && path != "audit_every_steps" && !path.starts_with("eval_every") &&
         !path.starts_with("init_from");
}

void ClearDropped(const Message& before, const Message& after, Message& applied) {
  const auto& reflection = *before.GetReflection();
  std::vector<const FieldDescriptor*> had;
  std::vector<const FieldDescriptor*> has;
  reflection.ListFields(before, &had);
  reflection.ListFields(after, &has);
  for (const FieldDescriptor* field : had) {
    if (field->message_type() != nullptr && !field->is_repeated()) {
      ClearDropped(reflection.GetMessage(before, field), reflection.GetMessage(after, field),
                   *reflection.MutableMessage(&applied, field));
    } else if (!Contains(has, field)) {
      reflection.ClearField(&applied, field);
    }
  }
}

}  // namespace

v1::Training ReviseTraining(v1::Training applied, const v1::Training& before,
                            const v1::Training& after) {
  const int replicas = applied.replicas();
  const int numerics = applied.numerics();
  const v1::Training was = applied;
  ClearDropped(before, after, applied);
  // These have no default. They stand until the program joins, and gives its own.
  if (applied.length_case() == v1::Training::LENGTH_NOT_SET) {
    if (was.has_steps()) applied.set_steps(was.steps());
    if (was.has_epochs()) applied.set_epochs(was.epochs());
  }
  if (applied.batch_case() == v1::Training::BATCH_NOT_SET && was.has_global_batch()) {
    applied.set_global_batch(was.global_batch());
  }
  return ResolveTraining(after, std::move(applied), replicas, numerics);
}

absl::Status CheckStateFits(const v1::Training& before, const v1::Training& after) {
  const auto refuse = [](std::string_view what) {
    return absl::InvalidArgumentError(absl::StrCat(
        what, " once a job has started, because its saved state would not fit. Submit a new job"));
  };
  if (before.optimizer().kind() != after.optimizer().kind()) {
    return refuse("training.optimizer.kind: cannot change");
  }
  if ((before.optimizer().momentum() > 0) != (after.optimizer().momentum() > 0)) {
    return refuse("training.optimizer.momentum: cannot be turned on or off");
  }
  if (before.has_ema_decay() != after.has_ema_decay()) {
    return refuse("training.ema_decay: cannot be turned on or off");
  }
  if ((before.precision() == v1::PRECISION_FLOAT64) !=
      (after.precision() == v1::PRECISION_FLOAT64)) {
    return refuse("training.precision: cannot change to or from float64");
  }
  return absl::OkStatus();
}

Fields FieldsOf(const v1::JobSpec& spec) {
  Fields fields;
  Flatten(spec, "", fields);
  return fields;
}

std::vector<SettingChange> ListChanges(const v1::JobSpec& before, const v1::JobSpec& after) {
  Fields old_fields = FieldsOf(before);
  Fields new_fields = FieldsOf(after);
  std::set<std::string> paths;
  for (const auto& [path, value] : old_fields) paths.insert(path);
  for (const auto& [path, value] : new_fields) paths.insert(path);

  std::vector<SettingChange> changes;
  for (const std::string& path : paths) {
    const std::string& from = old_fields.try_emplace(path, "unset").first->second;
    const std::string& to = new_fields.try_emplace(path, "unset").first->second;
    if (from == to) continue;
    // The environment may hold secrets, and events are not secret.
    changes.push_back(
        {path == "env" ? "env changed" : absl::StrCat(path, " changed from ", from, " to ", to),
         AltersResult(path, after.training())});
  }
  return changes;
}

}  // namespace ballast
