// The `checkpoint` commands. Those that take a URI need no coordinator.

#include <absl/strings/str_format.h>

#include <iostream>

#include "checkpoint/compare.h"
#include "checkpoint/export.h"
#include "checkpoint/import/import.h"
#include "checkpoint/manifest.h"
#include "checkpoint/modules.h"
#include "client/cli/commands.h"
#include "client/cli/job_reader.h"
#include "client/cli/output.h"
#include "client/cli/status_line.h"
#include "common/proto.h"
#include "common/text.h"
#include "common/uri.h"

namespace ballast::cli {
namespace {

absl::StatusOr<CheckpointReader> OpenCheckpoint(const std::string& reference) {
  ASSIGN_OR_RETURN(const std::string uri, ResolveCheckpoint(reference));
  return CheckpointReader::Open(uri);
}

// With --json, prints the checkpoint's summary in place of `text`.
absl::Status Report(const CheckpointReader& checkpoint, const std::string& text,
                    const Arguments& arguments) {
  if (arguments.json) return PrintJson(Summarize(checkpoint.uri(), checkpoint.manifest()));
  Print(text);
  return absl::OkStatus();
}

std::string Explain(const v1::TensorDiff& tensor) {
  if (tensor.first().empty()) return "only in the second";
  if (tensor.second().empty()) return "only in the first";
  if (tensor.first() == tensor.second()) return "values differ";
  return absl::StrCat(tensor.first(), " against ", tensor.second());
}

absl::Status ExportFolder(const CheckpointReader& checkpoint, const std::string& module,
                          const std::string& prefix, const Arguments& arguments) {
  const absl::StatusOr<Pretrained> model =
      FindPretrained(checkpoint.manifest().program_state(), module);
  if (absl::IsNotFound(model.status())) {
    return AsUsageError(absl::InvalidArgumentError(
        absl::StrCat("OUT must end in .safetensors or .pt. It cannot be a folder, because ",
                     model.status().message())));
  }
  RETURN_IF_ERROR(Annotate(model.status(), "cannot export `" + module + "` as a folder"));
  ASSIGN_OR_RETURN(const int count, ExportPretrained(checkpoint, prefix, *model, arguments.second));
  if (!arguments.json) {
    for (const std::string& note : model->notes) Print(note);
  }
  return Report(checkpoint,
                absl::StrCat("wrote ", model->is_adapter() ? "an adapter" : "a model", " of ",
                             Count(count, "tensor"), " to ", arguments.second),
                arguments);
}

}  // namespace

absl::Status ListCheckpoints(const Arguments& arguments) {
  ASSIGN_OR_RETURN(JobReader reader, JobReader::Open(arguments));
  ASSIGN_OR_RETURN(const auto list, reader.Checkpoints());
  if (arguments.json) return PrintJson(list);
  ASSIGN_OR_RETURN(const v1::Job job, reader.Get());
  const std::string& metric = job.checkpoint().keep_best().metric();
  std::vector<std::string> headings = {"STEP", "SAVED", "SIZE", "DIGEST", "URI"};
  if (!metric.empty()) headings.insert(headings.begin() + 1, metric);
  Table table(headings);
  for (const v1::Checkpoint& each : list.checkpoints()) {
    std::vector<Cell> row = {absl::StrCat(each.step()), AgeText(each.time()),
                             HumanBytes(each.size_bytes()), each.digest(), each.uri()};
    Cell score = each.has_score() ? NumberText(each.score()) : "-";
    if (each.uri() == job.best_checkpoint().uri()) score = {score.text + " (best)", Style::kGreen};
    if (!metric.empty()) row.insert(row.begin() + 1, score);
    table.Add(std::move(row));
  }
  table.Print();
  return absl::OkStatus();
}

absl::Status PrintPath(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::string uri, ResolveCheckpoint(arguments.uri));
  if (!arguments.json) {
    Print(uri);
    return absl::OkStatus();
  }
  v1::Checkpoint checkpoint;
  checkpoint.set_uri(ValidUtf8(uri));
  std::cout << ToJson(checkpoint, /*all_fields=*/false);
  return absl::OkStatus();
}

absl::Status Inspect(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const CheckpointReader checkpoint, OpenCheckpoint(arguments.uri));
  const v1::Manifest& manifest = checkpoint.manifest();
  if (arguments.json) return PrintJson(manifest);
  Table summary;
  summary.Add({"job", manifest.spec().name()});
  summary.Add({"step", absl::StrFormat("%d, after %s", manifest.progress().step(),
                                       Count(manifest.progress().position(), "sample"))});
  summary.Add({"metrics", MetricsText(manifest.progress().metrics())});
  summary.Add({"digest", manifest.digest()});
  summary.Add(
      {"size", absl::StrFormat("%s in %s, format version %d",
                               HumanBytes(Summarize("", manifest).size_bytes()),
                               Count(manifest.files_size(), "file"), manifest.format_version())});
  summary.Add({"saved on", manifest.platform()});
  summary.Print();
  Print("");
  Table tensors({"TENSOR", "TYPE", "SIZE"});
  for (const v1::TensorEntry& tensor : manifest.tensors()) {
    const TensorInfo info = InfoOf(tensor);
    tensors.Add({info.name, info.Type(), HumanBytes(*ByteSize(info))});
  }
  tensors.Print();
  return absl::OkStatus();
}

absl::Status Verify(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const CheckpointReader checkpoint, OpenCheckpoint(arguments.uri));
  RETURN_IF_ERROR(checkpoint.VerifyAll(ShowProgress("verifying")));
  const v1::Manifest& manifest = checkpoint.manifest();
  return Report(checkpoint,
                absl::StrFormat("whole: step %d, %s, digest %s", manifest.progress().step(),
                                Count(manifest.tensors_size(), "tensor"), manifest.digest()),
                arguments);
}

absl::Status Diff(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const CheckpointReader first, OpenCheckpoint(arguments.uri));
  ASSIGN_OR_RETURN(const CheckpointReader second, OpenCheckpoint(arguments.second));
  // The manifests speak for the bytes only if these are whole.
  RETURN_IF_ERROR(first.VerifyAll(ShowProgress("verifying the first")));
  RETURN_IF_ERROR(second.VerifyAll(ShowProgress("verifying the second")));
  const v1::CheckpointDiff diff = ballast::Diff(first.manifest(), second.manifest());
  if (arguments.json) {
    RETURN_IF_ERROR(PrintJson(diff));
  } else if (diff.equal()) {
    Print("same bits: digest " + first.manifest().digest());
  } else {
    Table table;
    for (const v1::TensorDiff& tensor : diff.tensors()) table.Add({tensor.name(), Explain(tensor)});
    table.Print();
  }
  if (diff.equal()) return absl::OkStatus();
  return absl::FailedPreconditionError("the checkpoints differ in " +
                                       Count(diff.tensors_size(), "tensor"));
}

absl::Status Import(const Arguments& arguments) {
  v1::InitFrom from;
  ASSIGN_OR_RETURN(*from.mutable_path(), ResolveCheckpoint(arguments.file));
  from.set_key(arguments.key);
  from.set_ema(arguments.ema);
  ASSIGN_OR_RETURN(const v1::ImportReport report,
                   ballast::Import(from, ResolveUri(arguments.uri, ""), ShowProgress("importing")));
  if (arguments.json) return PrintJson(report);
  for (const std::string& note : report.notes()) Print(note);
  Print(absl::StrFormat("wrote %s to %s, digest %s", HumanBytes(report.checkpoint().size_bytes()),
                        report.checkpoint().uri(), report.checkpoint().digest()));
  return absl::OkStatus();
}

absl::Status Export(const Arguments& arguments) {
  const std::string& out = arguments.second;
  const bool torch = out.ends_with(".pt") || out.ends_with(".pth") || out.ends_with(".bin");
  if (IsS3(out)) return AsUsageError(absl::InvalidArgumentError("OUT must be a local path"));
  if (arguments.with_optimizer && (!torch || arguments.ema)) {
    return AsUsageError(absl::InvalidArgumentError(
        "--with-optimizer needs a .pt file, and includes the moving average without --ema"));
  }
  if (arguments.ema && !arguments.key.empty() && arguments.key != kDefaultModule) {
    return AsUsageError(absl::InvalidArgumentError(
        "only `model` has a moving average, so --ema cannot go with --key " + arguments.key));
  }
  ASSIGN_OR_RETURN(const CheckpointReader checkpoint, OpenCheckpoint(arguments.uri));
  const absl::StatusOr<std::string> module =
      ChooseModule(checkpoint.manifest(), arguments.key, "--key");
  RETURN_IF_ERROR(Annotate(module.status(), "cannot export " + checkpoint.uri()));
  const std::string prefix = arguments.ema ? std::string(kEmaPrefix) : ModulePrefix(*module);
  if (!torch && !out.ends_with(".safetensors")) {
    return ExportFolder(checkpoint, *module, prefix, arguments);
  }
  ASSIGN_OR_RETURN(const int count,
                   torch ? ExportTorch(checkpoint, prefix, arguments.with_optimizer, out)
                         : ExportSafetensors(checkpoint, prefix, out));
  return Report(checkpoint,
                absl::StrCat("wrote ", Count(count, "tensor"), " to ", arguments.second),
                arguments);
}

}  // namespace ballast::cli
