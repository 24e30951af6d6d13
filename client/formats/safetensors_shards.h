#pragma once

#include <string>

#include "client/formats/format.h"

// A model whose tensors are spread over several safetensors files, as Hugging Face saves one. The
// "weight_map" of its index file gives the name of each tensor's shard.
namespace tensorops::cli {

// Whether `path` is an index file, or a folder with an index or with safetensors files.
bool IsShardedModel(const std::string& path);

// The tensors of all shards, as one archive. A shard that cannot be opened fails only the tensors
// that the index puts in it, so the others need not have been downloaded.
StatusOrPtr<Archive> OpenShardedModel(const std::string& path,
                                      StatusOrPtr<Archive> (*open_shard)(Input&));

}  // namespace tensorops::cli
