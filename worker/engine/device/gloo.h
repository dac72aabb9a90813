#pragma once

#include "worker/engine/device/group.h"

namespace ballast {

// A group of two or more over Gloo. Its constructor blocks until all have connected.
class GlooGroup : public Group {
 public:
  GlooGroup(const GroupOptions& options, at::Device device);
  ~GlooGroup() override;

 private:
  Work StartAllGather(at::Tensor& out, at::Tensor& in) override;
  void Await(const Work& work) override;
};

}  // namespace ballast
