// A small task whose options reproduce the ways in which real models and processes misbehave.
// tests/support/oracle.py is the same model and data in plain PyTorch.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "worker/task.h"

namespace ballast {

// By name; a flag has an empty value.
//
//   samples=N, eval=N   the sizes of the two sets
//   width=N, depth=N    of the hidden layers; each has a BatchNorm unless no-batch-norm is given
//   dropout=P
//   twice               applies one layer twice
//   instance-norm       adds an InstanceNorm
//   counter             adds a buffer that the forward pass changes by the data
//   frozen              freezes the last hidden layer's weight
//   tied                registers a parameter under a second name
//   detections          adds a head with a BatchNorm, for samples 0 to 2 of every 8 only
//   skip-empty          skips that head on a replica that has none of them
//   unused              adds a parameter that no sample uses, and one for sample 0 of every 8
//   tokens              weighs samples by 1, 3, 50, 200, 0, 0, 7, 2 in turn
//   priors              adds a plain tensor attribute, as a detector's priors are
//   poison=A:B          makes the inputs of samples A to B - 1 infinite
//   bad-sample=N        throws on loading that sample
//   misuse=WHAT         max-norm, data-write, double-backward, global-generator, stray-layer or
//                       nondeterministic
//   trace=FILE          appends each training batch's sample ids and one random number to FILE
//   faults=FOLDER       see faults.h; `eval.oom` also runs out of memory once
using ProbeOptions = std::map<std::string, std::string>;

std::unique_ptr<Task> MakeProbeTask(const ProbeOptions& options);

}  // namespace ballast
