#pragma once

#include <string>
#include <vector>

#include "server/core/decide.h"
#include "server/core/job.h"
#include "tests/support/helpers.h"

namespace ballast {

// The real core, with a clock that the test turns and with agents and workers played by hand.
class CoreTest : public testing::Test {
 protected:
  absl::Status Try(const ClusterEvent& event);
  void Do(const ClusterEvent& event) { Must(Try(event)); }

  // `slots` is a Node in text format, or a count of CPU slots.
  void AddNode(const std::string& name, const std::string& slots);
  void AddNode(const std::string& name, int cpu_slots);
  // `spec` is a JobSpec in text format, without its command. The name is the id too.
  void Queue(const std::string& name, const std::string& spec,
             const std::string& owner = kAdminName);
  // Gives the owner a token with this cap, in place of any that they have.
  void Cap(const std::string& owner, int max_slots);

  const JobRecord& job(const std::string& id) const { return *cluster_.job(id); }
  std::string Message(const std::string& id) const;
  std::vector<int> Members(const std::string& id) const;

  // Lets all agents and workers do what they are told, until nothing more happens.
  void Settle();
  // Time passes, and everyone who is not in `silent_` keeps beating.
  void Pass(absl::Duration duration);

  // `status` and `exit` are in text format.
  void Report(const std::string& id, int worker, const std::string& status);
  void Exit(const std::string& id, int worker, const std::string& exit);
  absl::Status Commit(const std::string& id, int worker, int64_t step,
                      const std::string& more = "");

  Cluster cluster_{{.store = "/store"}};
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  std::vector<std::string> events_;
  // Node names, and "JOB/WORKER".
  std::set<std::string> silent_;
  // By node, further fields of its workers' JoinRequest, in place of this release's name.
  std::map<std::string, std::string> joins_;

 private:
  v1::ReportNodeRequest NodeReport(const std::string& name) const;
  void Obey(const JobRecord& job, const WorkerRecord& worker);

  int changes_ = 0;
};

}  // namespace ballast
