#pragma once

#include <string>

#include "worker/interface/checkpoints.h"
#include "worker/runtime/save_timer.h"
#include "worker/runtime/saver.h"

namespace ballast {

// Decides when a worker saves.
class Checkpointer final : public Checkpoints {
 public:
  // `membership` follows the generations.
  Checkpointer(CoordinatorClient& coordinator, const Membership& membership, TrainingState& state,
               const v1::JoinResponse& job, const std::string& platform);

  bool RestoreNewest(const Gather& gather) override;
  void Entered() override;
  Votes Vote(bool evaluation_follows) override;
  void ActOn(const Votes& votes) override;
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
  void Start(Saver::Save save);
  std::optional<double> Score();

  CoordinatorClient& coordinator_;
  const Membership& membership_;
  TrainingState& state_;
  const std::string folder_;
  v1::Manifest details_;
  Saver saver_;
  SaveTimer timer_;
  absl::Duration stall_;
  // Whether the save in progress has held up a step already, and whether its trouble has been told.
  bool awaited_ = false;
  bool told_ = false;
  bool score_missed_ = false;
};

}  // namespace ballast
