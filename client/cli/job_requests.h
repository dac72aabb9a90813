// What the commands that make jobs have in common.
#pragma once

#include <absl/functional/function_ref.h>

#include "client/cli/commands.h"
#include "client/cli/grid.h"
#include "client/cli/output.h"
#include "client/client.h"
#include "client/job_file.h"

namespace ballast::cli {

// With any command after the dashes, and with --set, --workers, --workdir and --lr-scale.
absl::StatusOr<v1::JobSpec> WithOverrides(v1::JobSpec spec, const Arguments& arguments);

// From the job file or the command, and those.
absl::StatusOr<v1::SubmitJobRequest> NewJob(const Arguments& arguments,
                                            const GridPoint& point = {});

// Another owner's job does not show its environment's values. Says which it has left out.
void DropHiddenValues(v1::Origin& origin);

template <typename Response>
absl::StatusOr<v1::Job> WithNotesSaid(const absl::StatusOr<Response>& response) {
  if (!response.ok()) return response.status();
  for (const std::string& note : response->notes()) Say("note: " + note);
  return response->job();
}

absl::Status PrintId(const v1::Job& job, const Arguments& arguments);

// "paused at step 120/500".
std::string StateAndStep(const v1::Job& job);

// Prints how the job ended, and succeeds only if it did. With `followed`, its workers' output has
// been shown, so a traceback is not repeated.
absl::Status Conclude(const v1::Job& job, const Arguments& arguments, bool followed = true);

// Runs `body` against the user's cluster, or against a local one that lasts as long as it does.
absl::Status WithCluster(int cpu_slots, absl::FunctionRef<absl::Status(const Client&)> body);

}  // namespace ballast::cli
