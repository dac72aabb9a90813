#include "agent/guarded_process.h"

#include <absl/synchronization/mutex.h>

#include <csignal>

#include "tests/support/helpers.h"

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Shell {
 public:
  Shell(const TempFolder& folder, const std::string& name, const std::string& script)
      : process_({.command = {"sh", "-c", script},
                  .environment = CurrentEnvironment(),
                  .directory = folder / "",
                  .slot_locks = {folder / "slot"},
                  .log = folder / name},
                 [this](const v1::Process& news) {
                   const absl::MutexLock lock(mutex_);
                   news_ = news;
                 }) {}

  v1::Process Await(bool (*holds)(const v1::Process&)) {
    const auto done = [&] { return holds(news_); };
    const absl::MutexLock lock(mutex_);
    EXPECT_TRUE(mutex_.AwaitWithTimeout(absl::Condition(&done), absl::Minutes(1)));
    return news_;
  }
  v1::Process AwaitStart() {
    return Await([](const v1::Process& p) { return p.pid() != 0; });
  }
  v1::Process AwaitEnd() {
    return Await([](const v1::Process& p) { return p.reaped(); });
  }

  GuardedProcess& process() { return process_; }

 private:
  absl::Mutex mutex_;
  v1::Process news_;
  GuardedProcess process_;
};

TEST(GuardedProcess, ReportsTheExitWithTheLastLines) {
  const TempFolder folder;
  const v1::Exit exit = Shell(folder, "log", "echo one; echo two >&2; exit 3").AwaitEnd().exit();
  EXPECT_EQ(exit.code(), 3);
  EXPECT_THAT(exit.log_tail(), ElementsAre("one", "two"));
}

TEST(GuardedProcess, LeavesNoOrphanEvenInAnotherSession) {
  const TempFolder folder;
  const std::string script =
      "mkfifo up; setsid sh -c 'echo $$ > up; exec sleep 1000' & cat up; sleep 1000 & echo $!";
  const v1::Exit exit = Shell(folder, "log", script).AwaitEnd().exit();
  ASSERT_EQ(exit.log_tail_size(), 2);
  for (const std::string& pid : exit.log_tail()) EXPECT_NE(kill(std::stoi(pid), 0), 0);
}

TEST(GuardedProcess, ASlotIsReusedOnlyOnceItsLastProcessIsReaped) {
  const TempFolder folder;
  Shell first(folder, "first", "exec sleep 1000");
  const int pid = first.AwaitStart().pid();
  EXPECT_EQ(getpgid(pid), pid);
  Shell second(folder, "second", "kill -0 " + std::to_string(pid));
  first.process().Kill();
  EXPECT_EQ(first.AwaitEnd().exit().signal(), SIGKILL);
  EXPECT_THAT(second.AwaitEnd().exit().log_tail(), testing::Contains(HasSubstr("No such process")));
}

}  // namespace
}  // namespace ballast
