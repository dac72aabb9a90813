#pragma once

#include <string>

#include "server/core/cluster.h"

namespace ballast {

// A change in the making: reads see the cluster with the edits so far, and the cluster is
// untouched.
class Draft {
 public:
  Draft(const Cluster& cluster, absl::Time now) : cluster_(cluster), now_(now) {}

  const Cluster& cluster() const { return cluster_; }
  absl::Time now() const { return now_; }
  Change& change() { return change_; }

  // The edited record if there is one, else the argument.
  const JobRecord& Current(const JobRecord& job) const;
  const NodeRecord& Current(const NodeRecord& node) const;

  JobRecord& Edit(const JobRecord& job);
  NodeRecord& Edit(const NodeRecord& node);

  void Record(const JobRecord& job, v1::EventKind kind, std::string message);

  // Records a choice that was made for the user, and returns it with the request too.
  void Note(const JobRecord& job, const std::string& message);

  void EndSameBits(JobRecord& job, const std::string& reason);

  // Leaves out the edits that changed nothing.
  Change Finish() &&;

 private:
  const Cluster& cluster_;
  absl::Time now_;
  Change change_;
};

}  // namespace ballast
