#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>

#include "ballast/v1/spec.pb.h"

namespace ballast {

class SpecReader;

// Builds a job spec from a YAML or JSON file and from overrides. Every error says where the value
// was written and which field it is for.
class JobFile {
 public:
  explicit JobFile(v1::JobSpec spec = {});
  JobFile(JobFile&&) noexcept;
  ~JobFile();

  absl::Status Load(const std::filesystem::path& path);
  absl::Status Parse(const std::string& text, const std::string& source);

  // Applies "a.b=value". The value is YAML, and `null` unsets the field. `source` names it in
  // errors.
  absl::Status Set(const std::string& assignment, const std::string& source = "--set");

  // The spec, once it has passed the checks that the coordinator will make.
  absl::StatusOr<v1::JobSpec> Validated() const;

  const v1::JobSpec& spec() const { return spec_; }

 private:
  void ExpandHomes();

  v1::JobSpec spec_;
  std::unique_ptr<SpecReader> reader_;
};

}  // namespace ballast
