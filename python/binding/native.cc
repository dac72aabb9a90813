// ballast._native: what the Python client shares with the CLI. It needs no LibTorch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "checkpoint/catalog.h"
#include "client/client.h"
#include "client/job_file.h"
#include "client/submission.h"
#include "common/text.h"
#include "workdir/archive.h"
#include "workdir/transfer.h"

namespace ballast {
namespace {

namespace py = pybind11;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const py::object type = py::module_::import("ballast._errors").attr("Error");
  py::set_error(type, type(ValidUtf8(status.message()), absl::StatusCodeToString(status.code())));
  throw py::error_already_set();
}

// Runs something slow without the GIL.
template <typename Action>
auto ValueOf(Action action) {
  std::optional<py::gil_scoped_release> released(std::in_place);
  auto result = action();
  released.reset();
  Check(result.status());
  return *std::move(result);
}

template <typename Message>
Message Parsed(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) throw py::value_error("not a serialized message");
  return message;
}

py::bytes Validated(const JobFile& file) {
  return ValueOf([&] { return file.Validated(); }).SerializeAsString();
}

Transport TransportWith(const std::string& ca_file) {
  return ca_file.empty() ? Transport::FromEnvironment() : Transport{.ca_file = ca_file};
}

// The Python client makes its own calls, by the C++ client's rules.
void DefineCallPolicy(py::module_& module) {
  module.attr("CALL_SECONDS") = absl::ToDoubleSeconds(kCallTimeout);
  module.attr("PATIENCE_SECONDS") = absl::ToDoubleSeconds(kClientPatience);
  module.attr("RETRY_SECONDS") = absl::ToDoubleSeconds(kClientRetryPeriod);
  module.attr("WORKDIR_PIECE_BYTES") = kWorkdirPieceBytes;
  module.def("channel_options", ChannelOptions);
  module.def("call_metadata", CallMetadata);
  module.def("is_transient",
             [](int code) { return IsTransient({static_cast<absl::StatusCode>(code), ""}); });
  module.def("explain_failure", [](int code, const std::string& message, const std::string& address,
                                   const std::string& ca_file) {
    const absl::Status status(static_cast<absl::StatusCode>(code), message);
    return ValidUtf8(ExplainFailure(status, address, TransportWith(ca_file)).message());
  });
}

void Define(py::module_& module) {
  DefineCallPolicy(module);
  module.def("load_spec", [](const std::string& path) {
    v1::JobSpec named;
    named.set_name(std::filesystem::path(path).stem().string());
    JobFile file(named);
    Check(file.Load(path));
    return Validated(file);
  });
  module.def("parse_spec", [](const std::string& text) {
    JobFile file;
    Check(file.Parse(text, "spec"));
    return Validated(file);
  });
  module.def("edit_spec", [](const std::string& spec, const std::vector<std::string>& assignments,
                             const std::string& source) {
    JobFile file(Parsed<v1::JobSpec>(spec));
    for (const std::string& each : assignments) Check(file.Set(each, source));
    return py::bytes(file.spec().SerializeAsString());
  });
  module.def("default_connection", [] {
    const Client client = Client::FromEnvironment();
    return std::pair(client.connection().address(), client.connection().token());
  });
  module.def("token_from_environment", [] { return ValueOf(TokenFromEnvironment); });
  module.def(
      "tls_roots",
      [](const std::string& address, const std::string& ca_file) -> std::optional<py::bytes> {
        const Transport transport = TransportWith(ca_file);
        if (!transport.UsesTls(address)) return std::nullopt;
        if (transport.ca_file.empty()) return py::bytes();
        return py::bytes(ValueOf([&] { return ReadPem(transport.ca_file); }));
      });
  module.def("delete_saves", [](const std::string& folder, const std::vector<std::string>& keep) {
    ValueOf([&]() -> absl::StatusOr<bool> {
      RETURN_IF_ERROR(DeleteSaves(folder, keep));
      return true;
    });
  });
  module.def("pack_workdir", [](const std::string& folder) {
    return py::bytes(ValueOf([&]() -> absl::StatusOr<std::string> {
      absl::StatusOr<std::string> archive = PackWorkdir(folder);
      RETURN_IF_ERROR(Annotate(archive.status(), "workdir " + folder));
      return archive;
    }));
  });
  module.def("request_from_checkpoint", [](const std::string& uri) {
    return py::bytes(ValueOf([&] { return RequestFromCheckpoint(uri); }).SerializeAsString());
  });
  module.def("original_workdir", [](const std::string& bytes) {
    const auto request = Parsed<v1::SubmitJobRequest>(bytes);
    return py::bytes(ValueOf([&] { return OriginalWorkdir(request); }));
  });
}

}  // namespace
}  // namespace ballast

PYBIND11_MODULE(_native, module) { ballast::Define(module); }
