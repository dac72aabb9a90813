#pragma once

#include <cstdint>
#include <string>

#include "worker/engine/audit/audit.h"
#include "worker/engine/session/elastic_group.h"

namespace ballast {

// Says which steps are audited, and acts on what the audits find.
class Auditor final : public AuditOwner {
 public:
  Auditor(Runtime& runtime, const ElasticGroup& group, const Progress& progress, const JobInfo& job)
      : runtime_(runtime), group_(group), progress_(progress), job_(job) {}

  // Before the first `backward` of each group.
  void BeginGroup(int64_t total_steps);

  bool IsDue(int64_t step) const override;
  Reruns Introduce() const override;
  void OnProgress() override;
  void Act(const Finding& finding) override;

 private:
  void EndPromise(const std::string& reason);

  Runtime& runtime_;
  const ElasticGroup& group_;
  const Progress& progress_;
  const JobInfo& job_;
  AuditHistory history_;

  // These are the same on all workers of the group.
  int64_t first_step_ = 0;
  int64_t total_steps_ = 0;
  bool is_on_ = false;
};

}  // namespace ballast
