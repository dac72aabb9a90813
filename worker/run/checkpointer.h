#pragma once

#include <string>

#include "worker/run/save_timer.h"
#include "worker/run/saver.h"
#include "worker/train/trainer.h"

namespace ballast {

// Decides when a worker saves. A slow or failing store never stops training: it costs saves, and
// says so.
class Checkpointer {
 public:
  // `settings` follow the generations.
  Checkpointer(CoordinatorClient& coordinator, const Device& device, const Settings& settings,
               const ModelState& state, const v1::JoinResponse& job, const std::string& platform);

  void Entered(const Membership& membership);

  // Before a step, this worker's wishes about saving. After it, acts on everyone's.
  Votes Vote();
  void ActOn(const Votes& votes, const Membership& membership);

  // Before the state changes: a save may still be copying it.
  void AwaitCopy();

  // How long saves have held up training since the last call.
  absl::Duration TakeStall() { return std::exchange(stall_, {}); }

  // Where a save that begins now goes.
  std::string UriNow(const Membership& membership) const;

  // Saves the state for good, and returns when the generation is over.
  void SaveAndWait(const Membership& membership, bool finished);

  // With no peers and no coordinator, writes a whole checkpoint for the job's next start to find.
  void SaveAlone(const Membership& membership);

  // Before the worker exits: its peers may be waiting for its share.
  void FinishWriting();

 private:
  SaveId IdNow(const Membership& membership) const;
  void StalledSince(absl::Time start);
  Saver::Save NewSave(const Membership& membership) const;
  void Start(Saver::Save save);
  std::optional<double> Score();
  bool IsKeptStepNext() const;

  CoordinatorClient& coordinator_;
  const Settings& settings_;
  const ModelState& state_;
  const std::string folder_;
  const absl::Duration timeout_;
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
