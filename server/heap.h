#pragma once

namespace tensorops::server {

// Gives the heap's free memory back to the system, which nothing else does.
void TrimHeap();

}  // namespace tensorops::server
