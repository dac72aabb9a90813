#pragma once

#include <filesystem>
#include <string>

#include "agent/guarded_process.h"
#include "agent/inventory.h"
#include "common/rpc.h"

namespace ballast {

// The agent's side of a launch. The references outlive the process.
struct Host {
  const Connection& coordinator;
  const Inventory& inventory;
  std::filesystem::path state;
  std::string name;
  std::string address;
  // The network interface that has that address. Empty if it is not known.
  std::string interface;
};

// How to run an assignment: its environment, its files, and what must be fetched first.
GuardedProcess::Options PlanLaunch(const v1::Assignment& assignment, const Host& host);

}  // namespace ballast
