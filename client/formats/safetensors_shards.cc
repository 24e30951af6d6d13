#include "client/formats/safetensors_shards.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <map>
#include <utility>
#include <vector>

#include "client/formats/arrays.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
constexpr std::string_view kShardSuffix = ".safetensors";

// Sorted, and without hidden files. Empty if `folder` cannot be listed.
std::vector<std::filesystem::path> FilesEndingIn(const std::string& folder,
                                                 std::string_view suffix) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.ends_with(suffix) && !name.starts_with('.')) paths.push_back(entry->path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

class ShardedArchive final : public Archive {
 public:
  explicit ShardedArchive(StatusOrPtr<Archive> (*open_shard)(Input&)) : open_shard_(open_shard) {}

  absl::Status AddWholeShard(const std::filesystem::path& path) {
    ASSIGN_OR_RETURN(Archive* const shard, OpenShard(path));
    for (size_t i = 0; i < shard->members().size(); ++i) Add(shard->members()[i], shard, i);
    return absl::OkStatus();
  }

  // Other tensors in the shard are left out, since the index may put them in another.
  void AddListedTensors(const std::filesystem::path& path, const std::vector<std::string>& names) {
    const absl::StatusOr<Archive*> shard = OpenShard(path);
    std::map<std::string_view, size_t> indices;
    for (size_t i = 0; shard.ok() && i < (*shard)->members().size(); ++i) {
      indices[(*shard)->members()[i].name] = i;
    }
    for (const std::string& name : names) {
      if (const auto found = indices.find(name); found != indices.end()) {
        Add((*shard)->members()[found->second], *shard, found->second);
      } else if (shard.ok()) {
        Add({name, InvalidArgument("the index puts it in {}, which lacks it", path.string())});
      } else {
        Add({name, shard.status()});
      }
    }
  }

  const std::vector<Member>& members() const override { return members_; }

  StatusOrPtr<TensorReader> Open(size_t member) override {
    RETURN_IF_ERROR(members_[member].spec.status());
    const auto [shard, index] = locations_[member];
    return shard->Open(index);
  }

 private:
  void Add(Member member, Archive* shard = nullptr, size_t index = 0) {
    members_.push_back(std::move(member));
    locations_.emplace_back(shard, index);
  }

  absl::StatusOr<Archive*> OpenShard(const std::filesystem::path& path) {
    ASSIGN_OR_RETURN(Input opened, Input::Open(path));
    // A reader of a file that can seek does not refer to its Input, so it can outlive this archive.
    RETURN_IF_ERROR(CheckSeekable(opened, path.string()));
    StatusOrPtr<Archive> shard = open_shard_(inputs_.emplace_back(std::move(opened)));
    if (!shard.ok()) return WithContext(path.filename().string(), shard.status());
    return shards_.emplace_back(*std::move(shard)).get();
  }

  StatusOrPtr<Archive> (*const open_shard_)(Input&);
  std::deque<Input> inputs_;
  std::vector<std::unique_ptr<Archive>> shards_;
  std::vector<Member> members_;
  // For each member, its shard and its index there.
  std::vector<std::pair<Archive*, size_t>> locations_;
};

}  // namespace

absl::StatusOr<TensorsByShard> ReadShardIndex(Input& input) {
  ASSIGN_OR_RETURN(const Literal index, ParseJson(input));
  TensorsByShard shards;
  for (const Literal& section : index.items) {
    if (section.name != "weight_map") continue;
    for (const Literal& tensor : section.items) {
      if (tensor.kind != Literal::Kind::kString || tensor.text.find('/') != tensor.text.npos) {
        return InvalidArgument("its weight_map needs to put {} in a file beside the index",
                               Quoted(tensor.name));
      }
      shards[tensor.text].push_back(tensor.name);
    }
  }
  if (shards.empty()) return InvalidArgument("it needs a weight_map that lists the tensors");
  return shards;
}

bool IsShardedModel(const std::string& path) {
  return path.ends_with(kIndexSuffix) || !FilesEndingIn(path, kIndexSuffix).empty() ||
         !FilesEndingIn(path, kShardSuffix).empty();
}

StatusOrPtr<Archive> OpenShardedModel(const std::string& path,
                                      StatusOrPtr<Archive> (*open_shard)(Input&)) {
  auto archive = std::make_unique<ShardedArchive>(open_shard);
  std::vector<std::filesystem::path> indexes = FilesEndingIn(path, kIndexSuffix);
  if (path.ends_with(kIndexSuffix)) indexes = {path};
  if (indexes.size() > 1) {
    return InvalidArgument("it has several indexes; give one, such as {}", indexes[0].string());
  }
  if (indexes.empty()) {
    for (const std::filesystem::path& shard : FilesEndingIn(path, kShardSuffix)) {
      RETURN_IF_ERROR(archive->AddWholeShard(shard));
    }
    return {std::move(archive)};
  }
  ASSIGN_OR_RETURN(Input index, Input::Open(indexes[0]));
  const absl::StatusOr<TensorsByShard> shards = ReadShardIndex(index);
  if (!shards.ok()) return WithContext("its index", shards.status());
  for (const auto& [file, names] : *shards) {
    archive->AddListedTensors(indexes[0].parent_path() / file, names);
  }
  return {std::move(archive)};
}

}  // namespace tensorops::cli
