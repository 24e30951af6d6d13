#pragma once

namespace tensorops::server {

// `tensorops-server salvage FROM TO`, with argv[0] being "salvage". Gives the exit status.
int RunSalvage(int argc, char** argv);

}  // namespace tensorops::server
