// The same model as sine.cc, in a loop of its own.
//
//   ballast run --workers 1:4 -- build/sine_loop

#include <iostream>

#include "sine.h"
#include "worker/run/main.h"

namespace {

void Train(ballast::Run& run) {
  const Sine data;
  const auto net = std::make_shared<Net>();
  run.Track("model", net);
  const ballast::TrackedOptimizer optimizer = run.AddOptimizer("optimizer", "model");

  for (ballast::Step& step : run.steps(data)) {
    const double loss =
        step.Backward([&](const ballast::Batch& batch) { return net->Loss(batch); });
    optimizer.Step();
    optimizer.ZeroGrad();
    if (step.ends_epoch && run.is_main()) std::cout << "loss " << loss << "\n";
  }
}

}  // namespace

int main() {
  ballast::WorkerOptions options;
  options.training.set_global_batch(64);
  options.training.set_steps(2000);
  options.training.mutable_optimizer()->set_kind(ballast::v1::OPTIMIZER_KIND_ADAM);
  ballast::RunLoop(Train, options);
}
