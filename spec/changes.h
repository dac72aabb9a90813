// What may change in a job that has already trained.
#pragma once

#include <absl/status/status.h>

#include <map>
#include <string>
#include <vector>

#include "ballast/v1/spec.pb.h"

namespace ballast {

struct SettingChange {
  // "training.optimizer.lr changed from 0.01 to 0.001".
  std::string description;
  bool alters_result = false;
};

// The training to apply once the spec's has gone from `before` to `after`. What the program
// supplied stays, and a field that the spec no longer has goes back to its default.
v1::Training ReviseTraining(v1::Training applied, const v1::Training& before,
                            const v1::Training& after);

// Fails on a change that the saved state could not follow.
absl::Status CheckStateFits(const v1::Training& before, const v1::Training& after);

// The fields that are set, as text, by their paths.
std::map<std::string, std::string> FieldsOf(const v1::JobSpec& spec);

// The differences between two specs whose training is resolved.
std::vector<SettingChange> ListChanges(const v1::JobSpec& before, const v1::JobSpec& after);

}  // namespace ballast
