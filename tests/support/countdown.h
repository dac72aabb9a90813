// Kills a worker at the Nth point of a step. The points are the two sides of every collective, and
// whatever the loop adds. A Python loop reaches these through ctypes.
#pragma once

#include "worker/engine/device/device.h"

extern "C" {

// A CPU whose groups count down.
ballast::Device* OpenCountdownCpu();

// At 0, the point's name is written to `file`. With `points` below 0 it stops counting.
void StartCountdown(int points, const char* file);
void PauseCountdownUntilNextGroup();
void CountDown(const char* point);
}
