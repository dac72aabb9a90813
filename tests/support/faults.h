#pragma once

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

#include "common/worker_env.h"

namespace ballast {

// A test steers a running worker by creating files named POINT.ACTION, or POINT.ACTION.WORKER for
// one worker. The task's points are forward, backward and eval; probe_main.cc adds more.
//
// `slow`, `crawl`, `block` and `throw` act while the file exists, and `block` creates NAME.fired.
// `kill`, `stop`, `term` and `hang` act once, and rename the file to NAME.fired.
//
// `parameter.flip` flips a bit once, in a forward pass. While `loss.wrong` exists, losses are off.
// `update.flip` waits for the first pass after an update, and so never hits an audit's. That one
// follows the workers' comparison, and a sharded update can then overwrite the flip before any sees
// it.
class Faults {
 public:
  explicit Faults(std::filesystem::path folder = {}) : folder_(std::move(folder)) {}

  void Trigger(const std::string& point) const {
    if (folder_.empty()) return;
    if (Find(point + ".slow")) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (Find(point + ".crawl")) std::this_thread::sleep_for(std::chrono::milliseconds(250));
    if (const auto path = Find(point + ".block")) std::ofstream(*path + ".fired").close();
    while (Find(point + ".block")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (Find(point + ".throw")) throw std::runtime_error("the probe was told to throw");
    if (Fire(point + ".kill")) raise(SIGKILL);
    if (Fire(point + ".stop")) raise(SIGSTOP);
    if (Fire(point + ".term")) raise(SIGTERM);
    if (Fire(point + ".hang")) std::this_thread::sleep_for(std::chrono::hours(1));
  }

  std::optional<std::string> Find(const std::string& name) const {
    const char* worker = std::getenv(kWorkerVariable);
    for (const std::string& each : {name, name + "." + (worker != nullptr ? worker : "")}) {
      if (!folder_.empty() && std::filesystem::exists(folder_ / each)) return folder_ / each;
    }
    return std::nullopt;
  }

  // Whether the file was there. It then is no more.
  bool Fire(const std::string& name) const {
    const std::optional<std::string> path = Find(name);
    return path && rename(path->c_str(), (*path + ".fired").c_str()) == 0;
  }

 private:
  std::filesystem::path folder_;
};

}  // namespace ballast
