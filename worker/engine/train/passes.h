#pragma once

#include "worker/engine/device/generators.h"
#include "worker/engine/tensors.h"
#include "worker/engine/train/pass.h"
#include "worker/interface/progress.h"
#include "worker/interface/settings.h"

namespace ballast {

// How a replica's passes are run in one call. A step and its audit must not differ in any of it.
struct Passes {
  // Before the replica's first pass.
  void Seed(int replica) const;
  Loss Forward(const Model& model, const Inputs& inputs, int slot) const;
  // Only if the loss has a gradient.
  void Backward(const Loss& result) const;

  const Settings& settings;
  const Device& device;
  Generators& generators;
  const Progress& progress;
  const Workarounds& workarounds;
  const LossFunction& loss;
  // Its place among the step's calls.
  int call = 0;
};

inline bool HasGradient(const Loss& loss) {
  return loss.total.defined() && loss.total.requires_grad();
}

}  // namespace ballast
