#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/formats/format.h"

// A model whose tensors are spread over several safetensors files, as Hugging Face saves one. The
// "weight_map" of its index file gives the name of each tensor's shard.
namespace tensorops::cli {

// The names of the tensors in each shard, by the shard's file name.
using TensorsByShard = std::map<std::string, std::vector<std::string>>;

// Refuses an index that names a file outside its own folder.
absl::StatusOr<TensorsByShard> ReadShardIndex(Input& input);

// Whether `path` is an index file, or a folder with an index or with safetensors files.
bool IsShardedModel(const std::string& path);

// The tensors of all shards, as one archive. A shard that cannot be opened fails only the tensors
// that the index puts in it, so the others need not have been downloaded.
StatusOrPtr<Archive> OpenShardedModel(const std::string& path,
                                      StatusOrPtr<Archive> (*open_shard)(Input&));

}  // namespace tensorops::cli
