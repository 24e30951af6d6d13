#include "core/maps/map_rules.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <set>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

constexpr size_t kMaxDigestLength = 128;
constexpr size_t kMaxCellBytes = 1024 * kMiB;

absl::Status CheckTensorSpec(std::string_view field, const TensorSpec& spec) {
  const absl::StatusOr<size_t> size = CountElements(spec.shape);
  if (!size.ok()) return WithContext(field, size.status());
  if (spec.shape.size() == kMaxRank) {
    return InvalidArgument("{} has {} axes, which leaves none for a batch", field, kMaxRank);
  }
  if (*size == 0 || *size > kMaxCellBytes / ElementBytes(spec.dtype)) {
    return InvalidArgument("{} is {}, but needs at least one element and at most {} bytes", field,
                           TypeText(spec.dtype, spec.shape), kMaxCellBytes);
  }
  return absl::OkStatus();
}

absl::Status CheckSameSpec(std::string_view name, const std::optional<MapSpec>& now,
                           const std::optional<MapSpec>& next) {
  if (now == next) return absl::OkStatus();
  return Error(Reason::kSpecChange,
               "map {} would change from {} to {}; set allow_spec_change if that is meant",
               Quoted(name), SpecText(now), SpecText(next));
}

}  // namespace

bool IsMapName(std::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) || c == '.' || c == '_' || c == '-';
  };
  return !name.empty() && name.size() <= kMaxMapNameLength && std::ranges::all_of(name, allowed);
}

absl::Status CheckMapName(std::string_view field, std::string_view name) {
  if (IsMapName(name)) return absl::OkStatus();
  return InvalidArgument("{} is {}, but needs 1 to {} of the characters A-Z a-z 0-9 . _ -", field,
                         Quoted(name), kMaxMapNameLength);
}

absl::Status CheckMapSpec(const std::optional<MapSpec>& spec) {
  if (!spec) return absl::OkStatus();
  RETURN_IF_ERROR(CheckTensorSpec("spec.key", spec->key));
  return CheckTensorSpec("spec.value", spec->value);
}

absl::Status CheckDigest(std::string_view digest) {
  const auto printable = [](char c) { return absl::ascii_isprint(static_cast<unsigned char>(c)); };
  if (digest.size() <= kMaxDigestLength && std::all_of(digest.begin(), digest.end(), printable)) {
    return absl::OkStatus();
  }
  return InvalidArgument("digest is {}, but needs up to {} printable ASCII characters",
                         Quoted(digest), kMaxDigestLength);
}

absl::Status CheckImportHeader(const ImportHeader& header) {
  RETURN_IF_ERROR(CheckDigest(header.digest));
  if (!header.staged) return CheckMapName("map_name", header.map_name);
  if (header.map_name.empty() && !header.replace && header.expected_map_id == 0) {
    return absl::OkStatus();
  }
  return InvalidArgument("a staged import takes no map_name, replace or expected_map_id");
}

std::string SpecText(const std::optional<MapSpec>& spec) {
  if (!spec) return "untyped";
  return fmt::format("{} -> {}", TypeText(spec->key.dtype, spec->key.shape),
                     TypeText(spec->value.dtype, spec->value.shape));
}

ImportHeader HeaderOfStagedCopy(const MapInfo& source) {
  return {.map_name = "",
          .spec = source.spec,
          .staged = true,
          .digest = source.digest,
          .position = source.position};
}

absl::Status MapAbsent(std::string_view name) {
  return Error(Reason::kMapAbsent, "there is no map named {}", Quoted(name));
}

absl::Status CheckExpectedId(std::string_view name, const MapRecord* current,
                             uint64_t expected_id) {
  if (expected_id == 0 || (current != nullptr && current->id == expected_id)) {
    return absl::OkStatus();
  }
  return Error(Reason::kMapIdMismatch, "map {} {}, but the id {} was expected", Quoted(name),
               current == nullptr ? "does not exist" : fmt::format("has the id {}", current->id),
               expected_id);
}

absl::Status CheckPublish(const ImportHeader& header, const MapRecord* current) {
  if (current != nullptr && !header.replace) {
    return Error(absl::StatusCode::kAlreadyExists, "there is already a map named {}",
                 Quoted(header.map_name));
  }
  RETURN_IF_ERROR(CheckExpectedId(header.map_name, current, header.expected_map_id));
  if (current == nullptr || header.allow_spec_change) return absl::OkStatus();
  return CheckSameSpec(header.map_name, current->spec, header.spec);
}

absl::StatusOr<std::vector<std::string>> NamesToSwap(std::span<const SwapPair> pairs) {
  std::set<std::string_view> names;
  const auto check_name = [&](size_t index, std::string_view member, std::string_view name) {
    const std::string field = fmt::format("pairs[{}].{}", index, member);
    RETURN_IF_ERROR(CheckMapName(field, name));
    if (names.insert(name).second) return absl::OkStatus();
    return InvalidArgument("{} is {} again, but no name may appear twice", field, Quoted(name));
  };
  for (size_t i = 0; i < pairs.size(); ++i) {
    RETURN_IF_ERROR(check_name(i, "first_name", pairs[i].first_name));
    RETURN_IF_ERROR(check_name(i, "second_name", pairs[i].second_name));
  }
  return std::vector<std::string>(names.begin(), names.end());
}

absl::Status CheckSwap(std::span<const SwapPair> pairs, bool allow_spec_change,
                       absl::FunctionRef<const MapRecord*(std::string_view)> find) {
  RETURN_IF_ERROR(NamesToSwap(pairs).status());
  for (const SwapPair& pair : pairs) {
    const MapRecord* const first = find(pair.first_name);
    const MapRecord* const second = find(pair.second_name);
    RETURN_IF_ERROR(CheckExpectedId(pair.first_name, first, pair.expected_first_id));
    if (first == nullptr) return MapAbsent(pair.first_name);
    if (second != nullptr && !allow_spec_change) {
      RETURN_IF_ERROR(CheckSameSpec(pair.second_name, second->spec, first->spec));
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops
