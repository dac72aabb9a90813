#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "worker/engine/tracked.h"

namespace ballast {

// The replicas that a worker hosts, for the length of one call. They take turns on the user's
// modules: while one has its turn, the gradients, buffers, frozen flags and attributes there are
// its own. Each starts from the modules as the call found them, and unless Commit is called, that
// is how they are left. So a call that is given up changes nothing.
class Replicas {
 public:
  // With `copies`, each has one of those in place of `model`.
  Replicas(const Model& model, TrackedModules& tracked, int count,
           std::span<const Model> copies = {});
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;
  ~Replicas();

  // Those of the replica whose turn it is.
  const Model& model() const { return ModelOf(current_); }
  int current() const { return current_; }

  // A slot beyond the replicas', for one that is computed again. With copies it has the first's.
  int spare() const { return static_cast<int>(states_.size()) - 1; }

  // Calls `hook` with a parameter's index whenever its gradient has been added to, until it is
  // given another.
  void OnGradient(std::function<void(int)> hook);

  // See Attributes::Forget.
  std::vector<std::string> ForgetAttributes();

  void BeginTurn(int slot);
  void EndTurn();
  // Ends the replica's last turn. Only what the first replica leaves is kept.
  void Finish();
  // Ends the turn, and forgets all that the replica has done.
  void Discard();

  // The buffers as the call found them.
  std::vector<at::Tensor> start_buffers() const;

  // What the first replica has left: its buffers, and the parameters that it has frozen or
  // unfrozen.
  std::vector<at::Tensor> first_buffers() const;
  std::vector<int> first_toggled() const;

  // Gives the modules these buffers and flags, the first replica's attributes, and back their own
  // gradients.
  void Commit(const std::vector<at::Tensor>& buffers, const std::vector<int>& toggled);

 private:
  struct State {
    bool begun = false;
    std::vector<at::Tensor> gradients;
    std::vector<bool> trainable;
    // The buffers, and then `unregistered_`.
    std::vector<at::Tensor> values;
    // Of those, as the turn began.
    std::vector<int64_t> versions;
  };

  const Model& ModelOf(int slot) const {
    return copies_.empty() ? model_ : copies_[slot % spare()];
  }
  const at::Tensor& Handle(const Model& model, size_t index) const;
  void Read(const Model& model, State& state) const;
  void Write(const Model& model, State& state) const;
  void Reset();

  const Model& model_;
  const std::span<const Model> copies_;
  const std::unique_ptr<Attributes> attributes_;
  // Small tensors that are plain attributes. They follow the turn as buffers do.
  std::vector<at::Tensor> unregistered_;
  State start_;
  std::vector<State> states_;
  int current_ = 0;
  std::function<void(int)> hook_;
};

}  // namespace ballast
