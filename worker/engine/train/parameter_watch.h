#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "worker/engine/device/device.h"
#include "worker/engine/tensors.h"

namespace ballast {

// Thrown on all workers of a group alike, before the call has changed anything.
class ParametersDiffer : public std::exception {};

// Hashes the parameters before and after a call's passes. That shows a pass that changes one, even
// through `.data`. The second hash is the step's fingerprint, and the workers compare it before any
// of them uses the others' results. With it they compare the buffers as the call found them, which
// the call would replace by one worker's.
class ParameterWatch {
 public:
  static constexpr int64_t kNone = -1;

  // What a worker tells the others.
  struct Reading {
    // Takes the values of End's vectors off the front.
    void AddDevicePart(std::span<const double>& values);

    uint64_t fingerprint = 0;
    uint64_t buffers = 0;
    // See Trainer::Call.
    uint64_t kernels = 0;
    // The first that a pass has changed: among all, and among those on the device.
    int64_t changed = kNone;
    int64_t changed_on_device = kNone;
    int64_t count_on_device = 0;
    bool has_buffers_on_device = false;
  };

  // `models` are the replicas', which share the parameters' storage.
  ParameterWatch(const Device& device, const Model& model, std::span<const Model> models);

  // It does not wait. Any part that is on the device is added to `values`, as float64 vectors.
  Reading End(uint64_t kernels, std::vector<at::Tensor>& values) const;

  // Given every worker's. Throws ParametersDiffer, or PermanentError if the program is to blame.
  void Judge(const std::vector<Reading>& readings) const;

  // Those two, with a collective between them.
  void Compare(uint64_t kernels, Group& group) const;

 private:
  struct Hashes {
    // By parameter, of its version and its address, and of its bytes if the host holds those.
    std::vector<uint64_t> identities;
    uint64_t host_sum = 0;
    at::Tensor on_device;
  };

  Hashes Read() const;

  const Device& device_;
  const NamedTensors& parameters_;
  const std::span<const Model> models_;
  std::vector<size_t> on_host_;
  std::vector<size_t> on_device_;
  Hashes before_;
  uint64_t host_buffers_ = 0;
  at::Tensor device_buffers_;
};

}  // namespace ballast
