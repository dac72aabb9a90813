#pragma once

#include <memory>

#include "worker/engine/program.h"

namespace ballast {

std::unique_ptr<Program> AsProgram(std::unique_ptr<Task> task);

}  // namespace ballast
