#pragma once

#include <absl/status/statusor.h>
#include <google/protobuf/message.h>
#include <yaml-cpp/node/node.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

namespace ballast {

// Fills a protobuf message from YAML by reflection, and remembers where each field was written.
// Errors read "SOURCE:LINE: FIELD: PROBLEM".
class SpecReader {
 public:
  using Field = google::protobuf::FieldDescriptor;
  using Message = google::protobuf::Message;

  // Names the text that is read next. With `has_lines`, places in it get a line number.
  void SetSource(std::string source, bool has_lines);

  absl::Status ReadMessage(const YAML::Node& node, Message& message, const std::string& path);

  // Replaces the field's value. A null clears it.
  absl::Status ReadField(const YAML::Node& node, Message& message, const Field& field,
                         const std::string& path);

  // An unknown name gets the nearest known one.
  absl::StatusOr<const Field*> FindField(const Message& message, const std::string& name,
                                         const std::string& path) const;

  // Where the field was written, or else the nearest field around it, or "".
  std::string PlaceOf(std::string path) const;

  void Remember(const std::string& path, const YAML::Node& node);
  absl::Status Error(const std::string& path, std::string_view problem) const;

 private:
  using Entries = std::vector<std::pair<YAML::Node, YAML::Node>>;

  // A mapping's entries, with those that `<<` merges in.
  absl::StatusOr<Entries> EntriesOf(const YAML::Node& node, const std::string& path, int depth = 0);
  absl::Status ReadWorkerCount(const std::string& text, Message& range,
                               const std::string& path) const;
  absl::Status ReadMap(const YAML::Node& node, Message& message, const Field& field,
                       const std::string& path);
  // Sets a singular field, or adds to a repeated one.
  absl::Status ReadValue(const YAML::Node& node, Message& message, const Field& field,
                         const std::string& path);

  std::string source_;
  bool has_lines_ = false;
  std::map<std::string, std::string> places_;
  // Aliases can make a small file stand for a huge one.
  int values_left_ = 100'000;
};

}  // namespace ballast
