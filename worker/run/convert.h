// Between the API's messages and the engine's own types.
#pragma once

#include <vector>

#include "ballast/v1/checkpoint.pb.h"
#include "checkpoint/safetensors.h"
#include "worker/parallel/replicas.h"
#include "worker/train/progress.h"

namespace ballast {

// `training` is complete.
Settings ToSettings(const v1::Training& training);

v1::Progress ToProto(const Progress& progress, int64_t dataset_size);
Progress FromProto(const v1::Progress& progress);

void CopyMetrics(const Metrics& metrics, google::protobuf::Map<std::string, double>& out);

// Sorted by name, as a manifest's are.
NamedTensors SortedByName(NamedTensors tensors);

// Throws PermanentError for a dtype that safetensors lacks.
std::vector<TensorInfo> InfosOf(const NamedTensors& tensors);
at::ScalarType ScalarTypeOf(const TensorInfo& info);

}  // namespace ballast
