#include "client/cli/bundle.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <utility>

#include "client/cli/check_rows.h"
#include "client/cli/digests.h"
#include "client/cli/upload.h"
#include "client/cpp/pipelines.h"
#include "client/io/file.h"
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::cli {
namespace {

constexpr int kBundleFormat = 1;
constexpr size_t kMostManifestBytes = 1024 * kMiB;
// A publish gets the client's timeout once more for this much that the server may copy or load.
constexpr double kBytesPerTimeout = 256 * kMiB;

struct BundledTable {
  std::string name;
  std::string path;
  std::string digest;
};

struct SavedBundle {
  PipelineSpec pipeline;
  std::vector<PipelineCheck> checks = {};
  // Sorted by name.
  std::vector<BundledTable> tables = {};
};

// A server that was told a wrong digest would have later versions reuse the wrong rows, so even an
// upload is read through this.
absl::StatusOr<Input> OpenTable(const BundledTable& table) {
  return OpenVerifying(table.path, table.digest,
                       InvalidArgument("{} is not the file that bundle.pb describes: it is cut "
                                       "short, changed, or from another save",
                                       table.path));
}

bool IsMapName(std::string_view name) {
  return !name.empty() && std::all_of(name.begin(), name.end(), [](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) || c == '.' || c == '_' || c == '-';
  });
}

absl::StatusOr<SavedBundle> DecodeManifest(std::string_view bytes,
                                           const std::filesystem::path& folder) {
  const auto manifest = std::make_shared<v1::Bundle>();
  if (bytes.size() > kMostManifestBytes ||
      !manifest->ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      manifest->format() < 1) {
    return InvalidArgument("it is cut short or damaged");
  }
  if (manifest->format() > kBundleFormat) {
    return InvalidArgument("it has format {}, but this release reads {}; upgrade it",
                           manifest->format(), kBundleFormat);
  }
  ASSIGN_OR_RETURN(PipelineSpec pipeline, client_internal::WrapPipeline(manifest->pipeline()));
  SavedBundle bundle = {std::move(pipeline)};
  wire::TensorDecoder decoder(manifest, wire::ShortLists::kRefuse);
  for (const v1::PublishPipelineRequest::Check& message : manifest->checks()) {
    PipelineCheck& check = bundle.checks.emplace_back();
    check.rtol = message.rtol();
    check.atol = message.atol();
    for (const auto& [name, tensor] : message.inputs()) {
      ASSIGN_OR_RETURN(check.inputs[name], decoder.Decode("a check's input", tensor));
    }
    for (const auto& [name, tensor] : message.outputs()) {
      ASSIGN_OR_RETURN(check.outputs[name], decoder.Decode("a check's output", tensor));
    }
  }
  for (const auto& [name, digest] : manifest->digests()) {
    // It becomes part of a path.
    if (!IsMapName(name))
      return InvalidArgument("it lists {}, which is no map's name", Quoted(name));
    bundle.tables.push_back({name, folder / "maps" / (name + ".pb"), digest});
  }
  std::sort(bundle.tables.begin(), bundle.tables.end(),
            [](const BundledTable& a, const BundledTable& b) { return a.name < b.name; });
  return bundle;
}

absl::StatusOr<SavedBundle> ReadBundle(const std::filesystem::path& folder) {
  const std::string path = folder / "bundle.pb";
  if (std::error_code error; !std::filesystem::exists(path, error) && !error) {
    return InvalidArgument("{} has no bundle.pb: it is no bundle, or its save was cut off",
                           folder.string());
  }
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  ASSIGN_OR_RETURN(const std::string_view bytes, input.Read(kMostManifestBytes + 1));
  absl::StatusOr<SavedBundle> bundle = DecodeManifest(bytes, folder);
  RETURN_IF_ERROR(WithContext(path, bundle.status()));
  for (const BundledTable& table : bundle->tables) {
    ASSIGN_OR_RETURN(Input file, OpenTable(table));
    RETURN_IF_ERROR(ReadToEnd(file));
  }
  return bundle;
}

struct Uploads {
  std::vector<uint64_t> staged_ids = {};
  // Of all tables, uploaded or not.
  uintmax_t bytes = 0;
};

// Takes each table from the map in `by_digest`, or else uploads it.
absl::Status UploadTables(const Client& client, const SavedBundle& bundle,
                          ByName<uint64_t> by_digest, PublishOptions& options, Uploads& uploads) {
  for (const BundledTable& table : bundle.tables) {
    if (options.follow.contains(table.name)) continue;
    const auto [known, is_new] = by_digest.try_emplace(table.digest);
    if (is_new) {
      ASSIGN_OR_RETURN(Input input, OpenTable(table));
      ASSIGN_OR_RETURN(
          const MapInfo info,
          UploadMap(client, {.map_name = "", .staged = true, .digest = table.digest}, input));
      known->second = uploads.staged_ids.emplace_back(info.map_id);
    }
    std::error_code error;
    const uintmax_t bytes = std::filesystem::file_size(table.path, error);
    if (!error) uploads.bytes += bytes;
    options.maps[table.name] = known->second;
    options.digests[table.name] = table.digest;
    RETURN_IF_ERROR(Print(fmt::format("{} {}\n", is_new ? "Uploaded" : "Reused", table.name)));
  }
  return absl::OkStatus();
}

// Gives the checks the bundle's own rows of the tables that are followed.
absl::Status AddCheckRows(const Client& client, const std::string& name, const SavedBundle& bundle,
                          PublishOptions& options) {
  options.check_rows.clear();
  ByName<Tensor> known;
  for (ByName<Tensor> keys;;) {
    bool has_new_keys = false;
    for (const BundledTable& table : bundle.tables) {
      if (!options.follow.contains(table.name)) continue;
      const Tensor& wanted = keys[table.name];
      const auto [asked, is_first] = known.try_emplace(table.name, wanted);
      if (!is_first && asked->second == wanted) continue;
      has_new_keys = true;
      asked->second = wanted;
      ASSIGN_OR_RETURN(Input input, OpenTable(table));
      ASSIGN_OR_RETURN(options.check_rows[table.name], ReadCheckRows(input, wanted));
    }
    if (!has_new_keys) return absl::OkStatus();
    ASSIGN_OR_RETURN(keys, client.FindCheckKeys(name, bundle.pipeline, options));
  }
}

absl::StatusOr<int64_t> TryToPublish(const Client& client, const std::string& name,
                                     const SavedBundle& bundle, ByName<uint64_t> by_digest,
                                     PublishOptions& options) {
  Uploads uploads;
  absl::Status uploaded = UploadTables(client, bundle, std::move(by_digest), options, uploads);
  const double timeouts = 1 + static_cast<double>(uploads.bytes) / kBytesPerTimeout;
  const Client publisher = client.WithTimeout(client.timeout() * timeouts);
  if (uploaded.ok()) uploaded = AddCheckRows(publisher, name, bundle, options);
  absl::StatusOr<int64_t> version =
      uploaded.ok() ? publisher.PublishPipeline(name, bundle.pipeline, options) : uploaded;
  if (!version.ok() && !uploads.staged_ids.empty()) {
    // If this fails too, the maps go when their time is up.
    client.WithTimeout(absl::Seconds(2)).DiscardStagedMaps(uploads.staged_ids).IgnoreError();
  }
  return version;
}

}  // namespace

absl::StatusOr<int64_t> PublishBundle(const Client& client, const std::string& name,
                                      const std::string& folder, PublishOptions options) {
  ASSIGN_OR_RETURN(const SavedBundle bundle, ReadBundle(folder));
  options.checks = bundle.checks;
  std::vector<std::string> digests;
  digests.reserve(bundle.tables.size());
  for (const BundledTable& table : bundle.tables) digests.push_back(table.digest);
  ByName<uint64_t> by_digest;
  if (!digests.empty()) {
    ASSIGN_OR_RETURN(const std::vector<MapInfo> maps, client.ListMaps(digests));
    for (const MapInfo& map : maps) by_digest[map.digest] = map.map_id;
  }
  absl::StatusOr<int64_t> version = TryToPublish(client, name, bundle, by_digest, options);
  if (by_digest.empty() || ReasonOf(version.status()) != Reason::kMapAbsent) return version;
  // A map that was to be copied has been deleted or written to meanwhile.
  return TryToPublish(client, name, bundle, {}, options);
}

}  // namespace tensorops::cli
