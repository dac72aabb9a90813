// submit PROGRAM: runs a worker program on the cluster, and prints its final digest.

#include <filesystem>
#include <iostream>

#include "client/client.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  ballast::v1::SubmitJobRequest request;
  request.mutable_spec()->add_command(argv[1]);
  request.set_directory(std::filesystem::current_path().string());

  const ballast::Client client = ballast::Client::FromEnvironment();
  const auto submitted = client.Submit(request);
  const auto job = submitted.ok() ? client.Wait(submitted->job().id()) : submitted.status();
  if (!job.ok() || job->state() != ballast::v1::JOB_STATE_SUCCEEDED) {
    std::cerr << (job.ok() ? job->message() : job.status().message()) << '\n';
    return 1;
  }
  std::cout << job->latest_checkpoint().digest() << '\n';
}
