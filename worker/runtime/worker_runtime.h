#pragma once

#include <memory>

#include "worker/interface/runtime.h"
#include "worker/runtime/coordinator_stub.h"

namespace ballast {

std::unique_ptr<Runtime> NewWorkerRuntime(const std::shared_ptr<CoordinatorStub>& stub,
                                          v1::WorkerKey key, std::function<Vitals()> vitals);

}  // namespace ballast
