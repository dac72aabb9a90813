// Lets ballast.fit run on a simulated device, through ctypes.

#include "tests/support/sim_device.h"

extern "C" ballast::Device* OpenSimulatedDevice() {
  return ballast::OpenAssignedSimulatedGpu().release();
}
