// Between the API's messages and the plain structs that cross to the engine.
#pragma once

#include "ballast/v1/checkpoint.pb.h"
#include "ballast/v1/worker_service.pb.h"
#include "worker/interface/runtime.h"

namespace ballast {

// `training` is complete.
Settings ToSettings(const v1::Training& training);

v1::Progress ToProto(const Progress& progress, int64_t dataset_size);
Progress FromProto(const v1::Progress& progress);

v1::InitFrom ToProto(const WeightsSource& source);
WeightsSource FromProto(const v1::InitFrom& from);

v1::Standing ToProto(const JobProgress& progress);
v1::StepTime ToProto(const StepTime& time);
v1::Rollback ToProto(const Rollback& rollback);
v1::EventKind ToProto(EventKind kind);
v1::BreakKind ToProto(BreakKind kind);
v1::ExitKind ToProto(ExitKind kind);

void CopyMetrics(const Metrics& metrics, google::protobuf::Map<std::string, double>& out);

}  // namespace ballast
