// The environment variables through which an agent tells a worker who and where it is.
#pragma once

namespace ballast {

inline constexpr char kServerVariable[] = "BALLAST_SERVER";
inline constexpr char kTokenVariable[] = "BALLAST_TOKEN";
// For clients only.
inline constexpr char kTokenFileVariable[] = "BALLAST_TOKEN_FILE";
// See Transport.
inline constexpr char kCaFileVariable[] = "BALLAST_CA_FILE";
inline constexpr char kNoTlsVariable[] = "BALLAST_INSECURE_NO_TLS";
inline constexpr char kJobVariable[] = "BALLAST_JOB_ID";
inline constexpr char kWorkerVariable[] = "BALLAST_WORKER_ID";
// "cpu" or "gpu", and the slot's id on its node.
inline constexpr char kDeviceVariable[] = "BALLAST_DEVICE";
inline constexpr char kSlotVariable[] = "BALLAST_SLOT";
inline constexpr char kNodeAddressVariable[] = "BALLAST_NODE_ADDRESS";
// The archive that the worker's folder was unpacked from, if the job has a workdir.
inline constexpr char kWorkdirArchiveVariable[] = "BALLAST_WORKDIR_ARCHIVE";
// For a plain script only: the folder that outlasts its restarts.
inline constexpr char kCheckpointDirVariable[] = "BALLAST_CHECKPOINT_DIR";
// For a plain script that does not use that folder: 1 leaves out the store check.
inline constexpr char kSkipStoreCheckVariable[] = "BALLAST_SKIP_STORE_CHECK";
// From `ballast launch`, which acts on SIGUSR1 and SIGUSR2 itself. Slurm sends them to every
// process.
inline constexpr char kIgnoreUserSignalsVariable[] = "BALLAST_IGNORE_USER_SIGNALS";
// The file in which a worker that gives up leaves an ExitNote.
inline constexpr char kExitNoteVariable[] = "BALLAST_EXIT_NOTE";
// From `ballast replay`: the file that holds a Replay.
inline constexpr char kReplayVariable[] = "BALLAST_REPLAY";
// From that and `ballast check`: the folder for traces, and the first step that they are to have.
inline constexpr char kTraceVariable[] = "BALLAST_TRACE";
inline constexpr char kTraceFromVariable[] = "BALLAST_TRACE_FROM";

}  // namespace ballast
