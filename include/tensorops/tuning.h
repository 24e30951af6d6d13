#pragma once

namespace tensorops {

// Makes gRPC read its sockets on the threads that wait for calls. Recent releases otherwise read on
// threads of their own, and the hand-offs double the CPU time of a small call.
//
// The setting covers all gRPC in the process, so a Client never makes it by itself. Call this first
// in main(): it has no effect once gRPC is in use, nor on a release as old as 1.51. It leaves the
// environment alone. GRPC_EXPERIMENTS still applies, and wins for any experiment that it names.
void TuneGrpcForSmallCalls();

}  // namespace tensorops
