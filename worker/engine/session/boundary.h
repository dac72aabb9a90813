#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker/engine/session/reporter.h"
#include "worker/engine/session/state_keeper.h"
#include "worker/engine/train/progress.h"

namespace ballast {

// The end of a run.
struct Outcome {
  int64_t step = 0;
  Metrics metrics;
  std::string checkpoint;
};

// What the workers do together between two stages: they vote, and then save, stop or go on.
class Boundary {
 public:
  // With `evaluations`, those are stages of their own.
  Boundary(ModelState& state, const ElasticGroup& group, StateKeeper& keeper, Runtime& runtime,
           Reporter& reporter, const JobInfo& job, bool evaluations);

  // For ElasticGroup. Votes do not outlive their generation.
  void Settle(const std::vector<Claim>& claims);

  // A collective. False if the generation is over. `before_finishing` precedes the final save.
  bool Pass(const std::function<void()>& before_finishing);

  // The one that follows.
  StepInfo BeginStage();
  void EndStep() { vote_is_due_ = true; }

  // A loop that needs no exchange here sends its votes during the step, and hands in everyone's.
  Votes VoteDuring(const StepInfo& step);
  void TakeVotes(const Votes& votes) { votes_ = votes; }

  // Set once it has begun the job's final save.
  const std::optional<Outcome>& outcome() const { return outcome_; }

 private:
  Votes Vote(int64_t step, bool evaluated);
  Votes Agree();
  void ShareMetrics();
  int64_t total_steps() const;
  bool IsEvaluationDue() const;
  bool Finished() const;

  ModelState& state_;
  const ElasticGroup& group_;
  StateKeeper& keeper_;
  Runtime& runtime_;
  Reporter& reporter_;
  const JobInfo& job_;
  const bool evaluations_;

  // A step has ended in this generation, and the workers have not yet acted on what follows it.
  bool vote_is_due_ = false;
  // As of that step's start: a newer generation is waiting.
  bool superseded_ = false;
  std::optional<Votes> votes_;
  std::optional<Outcome> outcome_;
};

}  // namespace ballast
