// The user's own objects, as the engine reaches them. Python and C++ each implement this.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "worker/engine/tensors.h"

namespace ballast {

// The name of the module that export, init_from and the moving average are about.
inline constexpr char kMainModule[] = "model";

// An exception that has come up through another language, and so has lost its C++ type.
class ProgramError : public std::runtime_error {
 public:
  ProgramError(const std::string& text, std::function<void()> rethrow)
      : std::runtime_error(text), rethrow_(std::move(rethrow)) {}

  void RethrowOriginal() const { rethrow_(); }

 private:
  std::function<void()> rethrow_;
};

// What a pass can leave on the modules, besides the values of their buffers. It starts from the
// modules as they are when it is made, and puts that back when it is destroyed.
class Attributes {
 public:
  virtual ~Attributes() = default;

  // Sets aside what has changed as that replica's, and puts back the start.
  virtual void Stash(int slot) = 0;
  virtual void Restore(int slot) = 0;
  // Restores, for good.
  virtual void Keep(int slot) = 0;

  // Moves what a pass has assigned to a buffer's name into the tensor that was listed for it.
  virtual void CollectBuffers() {}

  // Tensors on the modules that a pass may write to, registered or not.
  virtual std::vector<at::Tensor> tensors() const { return {}; }
  // One of those that is not registered is about to keep what a pass wrote to it.
  virtual void NoteWrite(const at::Tensor& /*tensor*/) {}

  // In a turn: undoes what passes of earlier steps have left in attributes that are not saved, so
  // that the modules are as a new worker's would be. Returns their names. Of the tensors, it
  // writes only to these, which follow the turn. Each comes with its version outside the turn.
  using Versioned = std::vector<std::pair<at::Tensor, int64_t>>;
  virtual std::vector<std::string> Forget(const Versioned& /*tensors*/) { return {}; }
};

class TrackedModules {
 public:
  struct Entry {
    // As it was tracked, and the key in its state dict. A bare tensor has no key.
    std::string module;
    std::string key;
    at::Tensor tensor;
    // A buffer that the state dict leaves out.
    bool transient = false;
  };

  // A shared tensor appears under each of its names.
  struct Listing {
    std::vector<Entry> parameters;
    std::vector<Entry> buffers;
    std::vector<std::shared_ptr<torch::nn::Module>> modules;
  };

  virtual ~TrackedModules() = default;

  // Nothing if the last listing still holds.
  virtual std::optional<Listing> List() = 0;

  virtual std::unique_ptr<Attributes> WatchAttributes() = 0;

  // Usually none, and the replicas take turns on the tracked modules. Otherwise modules for each,
  // whose parameters share the tracked ones' storage.
  virtual std::span<const Model> Copies(int /*count*/) { return {}; }
};

// All state but the values of the modules' parameters and buffers. It may change its shape from
// step to step.
class TrackedState {
 public:
  virtual ~TrackedState() = default;

  // These leave out the shards, which here are the optimizers' state for each parameter.
  virtual Snapshot Save() = 0;

  // Loading takes two calls: the engine fills the tensors that the first returns, and lists the
  // modules' again. From a checkpoint, settings that the program has changed since then win, and
  // the second names them.
  virtual NamedTensors BeginLoad(const std::string& description) = 0;
  virtual std::vector<std::string> EndLoad(bool /*from_checkpoint*/, int64_t /*step*/,
                                           int64_t /*epoch*/) {
    return {};
  }

  // A checkpoint has one description, in which those of the shards have their places.
  virtual ShardSnapshots SaveShards() { return {}; }
  virtual std::string Join(const std::string& description, const ShardDescriptions& /*shards*/) {
    return description;
  }
  virtual ShardDescriptions ShardsIn(const std::string& /*description*/) { return {}; }
  // Replaces these shards. For the `absent` it only returns stand-ins, and an empty description
  // just drops the shard.
  virtual NamedTensors BeginLoadShards(const ShardDescriptions& /*shards*/,
                                       const std::set<std::string>& /*absent*/) {
    return {};
  }

  virtual bool HasOptimizer() { return false; }
  // Empty if its optimizers update each parameter by itself.
  virtual std::string WhyNotSharded() { return ""; }
  // For `.grad`, where other workers hold the gradient. They take no memory, and must not pass for
  // values. These are NaN.
  virtual std::vector<at::Tensor> Placeholders(const NamedTensors& parameters);

  // For init_from: the keys of the main module's extra state, and what the file has for them.
  virtual std::vector<std::string> ExtraStateKeys() { return {}; }
  virtual void SetExtraStates(const std::map<std::string, Snapshot>& /*states*/) {}

  // How far another tool's run had come.
  struct RunSoFar {
    int64_t steps = 0;
    int64_t epochs = 0;
    // The first group's, if the file has it.
    std::optional<double> lr;
  };

  // Goes on from another tool's run. `like` has that optimizer's state, without values, named
  // "PARAMETER/KEY". The engine fills the tensors of those names that this returns.
  virtual NamedTensors Continue(const NamedTensors& /*like*/,
                                const std::set<std::string>& /*absent*/, const RunSoFar& /*run*/) {
    return {};
  }
};

}  // namespace ballast
