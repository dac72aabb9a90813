#pragma once

#include <stdexcept>

namespace ballast {

// Fails the job at once. Throw it where a retry would fail in the same way, as for a missing file.
// Any other exception counts against max_restarts.
class PermanentError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The job has no more use for this worker.
class Dismissed : public std::exception {};

// The worker cannot go on without its coordinator, and has waited as long as it may.
class Orphaned : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace ballast
