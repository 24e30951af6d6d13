#pragma once

#include <vector>

namespace tensorops::server {

// In seconds. The same on every server, so that a fleet's histograms add up.
inline std::vector<double> LatencyBuckets() {
  return {10e-6, 25e-6, 50e-6, 100e-6, 150e-6, 250e-6, 500e-6, 750e-6, 1e-3, 2.5e-3, 5e-3,
          10e-3, 25e-3, 50e-3, 0.1,    0.25,   0.5,    1,      2.5,    10,   60};
}

}  // namespace tensorops::server
