#pragma once

#include <CLI/CLI.hpp>

#include "client/cli/commands.h"

namespace ballast::cli {

using Command = absl::Status (*)(const Arguments&);

// The commands and their options. Parsing with `app` sets the other two.
struct Grammar {
  Grammar();

  CLI::App app{"Data-parallel training whose result does not depend on the number of GPUs.",
               "ballast"};
  Arguments arguments;
  Command chosen = nullptr;
};

}  // namespace ballast::cli
