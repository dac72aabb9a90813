#pragma once

#include <absl/time/time.h>

#include <optional>
#include <string>

#include "server/launch/run_directory.h"

namespace ballast {

// Says when a node that is not the coordinator should try to become it. A wrong answer costs time
// and no more: the run's log decides who is.
class Election {
 public:
  Election(RunDirectory directory, std::string node)
      : directory_(std::move(directory)), node_(std::move(node)) {}
  ~Election() { WithdrawNote(); }

  // Takes the newest entry each time that it is read, and when this node's agent last had an
  // answer. Returns the reason to take over, if there is one.
  std::optional<std::string> Observe(const RunEntry& entry, absl::Time last_contact,
                                     absl::Time now);

  // Whether the present holder has been seen to write.
  bool holder_is_alive() const { return renewed_; }

  // How long this node has not reached the present holder.
  absl::Duration silence() const { return silence_; }

  void WithdrawNote();

 private:
  // Leaves a note that this node is cut off, and counts the others' notes.
  bool MostNodesAreCutOff(const RunState& state);

  const RunDirectory directory_;
  const std::string node_;
  std::string lease_id_;
  int64_t number_ = 0;
  absl::Time first_seen_;
  absl::Time last_seen_;
  absl::Duration unrenewed_;
  absl::Duration silence_;
  bool renewed_ = false;
  bool cut_off_ = false;
  std::string note_;
};

}  // namespace ballast
