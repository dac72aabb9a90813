// What passes between the agent and a ballast-guard, over the socket that is the guard's
// descriptor 3. The agent sends one byte to have SIGTERM sent. When its end closes, the
// guard kills.
#pragma once

#include <cstdint>

namespace ballast {

inline constexpr int kGuardSocket = 3;

inline constexpr char kTerminateWorker = 'T';
inline constexpr char kTerminateGroup = 'G';

struct GuardMessage {
  enum class Kind : uint8_t {
    kStarted,      // `value` is the worker's pid.
    kNoDirectory,  // `value` is errno.
    kNoProgram,    // `value` is errno.
    kExited,       // `value` is the wait status.
  };
  Kind kind;
  int value;
};

}  // namespace ballast
