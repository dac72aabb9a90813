// A cluster in one thread: the real core and the real agent logic, model workers, and a network
// that loses, repeats and delays messages. Everything follows from one seed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>

#include "agent/process_table.h"
#include "server/core/decide.h"

namespace ballast::sim {

inline constexpr int64_t kSteps = 20;

// What the worker library does, reduced to what the coordinator can see of it.
struct Worker {
  v1::WorkerKey key;
  std::string slot;
  v1::WorkerStatus status;
  v1::PollDirectiveResponse directive;
  v1::Generation generation;
  // -1 while it holds no state.
  int64_t step = -1;
  std::optional<v1::CommitCheckpointRequest> commit;
  // In a sharded job, it may hold the only copy of a shard.
  bool holds_shards = false;
  bool saved_and_waiting = false;
  bool frozen = false;
  bool dismissed = false;
  // For a plain script, which tells the coordinator nothing: the ticks of work that it has left.
  std::optional<int> script_ticks;
  int64_t poll = 0;
};

struct Agent {
  v1::Node node;
  int64_t incarnation = 1;
  // Of the workers that it starts.
  bool upgraded = false;
  ProcessTable process_table;
  std::map<ProcessKey, Worker> workers;
  bool up = true;
  int64_t poll = 0;
};

class World {
 public:
  explicit World(int seed);

  // A quarter of a second. With `faults`, things go wrong and users interfere.
  void Advance(bool faults);

  // Brings every agent back, upgraded, and the coordinator, and resumes the paused jobs.
  void Heal();

  bool AllFinished() const;
  const Cluster& cluster() const { return *cluster_; }

  // By name, how often each fault has fired and each rare path was taken, over all worlds.
  static std::map<std::string, int>& Fired();

 private:
  // world.cc: the network, the coordinator and the faults.
  int Pick(int count) { return static_cast<int>(random_() % count); }
  bool Fires(const char* fault, int one_in);
  void Send(const std::function<void()>& delivery);
  absl::Status Process(const ClusterEvent& event);
  void CheckDepartures(const JobRecord& before, const JobRecord& after);
  void RestartCoordinator();
  void SetCap();
  void Disturb();
  void Interfere();

  // processes.cc: agents and workers.
  void RunAgent(Agent& agent);
  void Start(Agent& agent, const v1::Assignment& assignment);
  void RunWorker(Agent& agent, Worker& worker);
  void Talk(const Agent& agent, Worker& worker);
  void Train(Worker& worker);
  static void End(Agent& agent, const ProcessKey& key, int signal);
  Worker* FindWorker(const ProcessKey& key);

  std::mt19937 random_;
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  bool faults_ = false;
  std::multimap<absl::Time, std::function<void()>> in_flight_;
  std::unique_ptr<Cluster> cluster_;
  bool coordinator_up_ = true;
  // What the database would hold.
  Change saved_;
  std::set<std::string> accepted_;
  std::map<std::string, Agent> agents_;
};

}  // namespace ballast::sim
