#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/interface/checkpoints.h"
#include "worker/runtime/keep_policy.h"
#include "worker/runtime/save_timer.h"
#include "worker/runtime/saver.h"
#include "worker/runtime/state_guard.h"

namespace ballast {

// Decides when a worker saves.
class Checkpointer final : public Checkpoints {
 public:
  // `membership` follows the generations.
  Checkpointer(CoordinatorClient& coordinator, const Membership& membership, TrainingState& state,
               Peers& peers, const v1::JoinResponse& job, const std::string& platform);

  bool RestoreNewest() override;
  void Entered() override;
  Votes Vote(int64_t step, bool evaluated) override;
  void ActOn(const Votes& votes) override;
  bool CompareNow() override;
  void AwaitCopy() override;
  double TakeStall() override { return absl::ToDoubleSeconds(std::exchange(stall_, {})); }
  std::string UriNow() const override;
  void SaveAndWait(bool finished) override;
  void SaveAlone() override;
  void FinishWriting() override;

 private:
  SaveId IdNow() const;
  void StalledSince(absl::Time start);
  Saver::Save NewSave() const;
  v1::Progress ProgressNow() const;
  bool AwaitPrevious();
  std::optional<StateSnapshot> Compare(bool may_wait = false);
  bool IsComparisonDue() const;
  void ApprovePending();
  void DropPending();
  void Start(Saver::Save save, std::optional<StateSnapshot> snapshot = std::nullopt);
  bool MustKeep(const Votes& votes);
  void SaveToKeep();
  std::optional<std::string> AwaitSave();
  void WarnOfMissingScore();

  CoordinatorClient& coordinator_;
  const Membership& membership_;
  TrainingState& state_;
  Peers& peers_;
  const std::string folder_;
  v1::Manifest details_;
  StateGuard guard_;
  Saver saver_;
  SaveTimer timer_;
  KeepPolicy keep_;
  // The comparison that the save in progress waits for. All workers of a generation have one or
  // none.
  std::optional<StateCheck> pending_;
  // The last step that it has seen saved to keep.
  int64_t kept_step_ = -1;
  // Metrics from the checkpoint that it has restored.
  std::vector<v1::Point> unsent_;
  absl::Duration stall_;
  // Whether the save in progress has held up a step already, and whether its trouble has been told.
  bool awaited_ = false;
  bool told_ = false;
  bool score_missed_ = false;
};

}  // namespace ballast
