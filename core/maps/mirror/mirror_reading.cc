#include "core/maps/mirror/mirror_reading.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/maps/local/local_reading.h"

namespace tensorops {

class MirrorReader::Reading final : public LocalReading {
 public:
  explicit Reading(const MirrorReader& reader)
      : LocalReading(reader.mirror_.renamings()), reader_(reader) {}

  // These two give whether the copies can serve.
  bool OpenNames(std::span<const std::string> names) {
    names_ = names;
    return reader_.mirror_.WithShown([&](const Mirror::Shown& shown, bool fresh) {
      return FindCopies(shown, fresh, names, std::identity());
    });
  }
  bool OpenVersion(std::string_view pipeline, int64_t number) {
    pipeline_ = pipeline;
    return reader_.mirror_.WithShown([&](const Mirror::Shown& shown, bool fresh) {
      const auto found = FindVersion(*shown.pipelines, pipeline, number);
      if (!found.ok()) return false;  // Redis may know better.
      version = {shown.pipelines, *found};
      return FindCopies(shown, fresh, version->maps, &MapBinding::name);
    });
  }

  bool in_memory() const override { return fallback_ == nullptr; }
  bool TryLock() override { return AllFollowTheLog() && LocalReading::TryLock(); }

  absl::Status ReadWhole(const OpContext& context,
                         absl::FunctionRef<absl::Status()> read) override {
    const auto read_copies = [&] {
      if (AllFollowTheLog()) return read();
      return LoseCopies(MirrorState::kLoading);
    };
    if (!lost_copies_) {
      absl::Status status = LocalReading::ReadWhole(context, read_copies);
      if (!lost_copies_) return status;
    }
    RETURN_IF_ERROR(FallBack(context));
    absl::Status status = fallback_->ReadWhole(context, [&] {
      maps = fallback_->maps;
      return read();
    });
    positions = fallback_->positions;
    return status;
  }

 private:
  template <typename Range, typename NameOf>
  bool FindCopies(const Mirror::Shown& shown, bool fresh, const Range& range, NameOf name_of) {
    Clear();
    MirrorState state = fresh ? MirrorState::kServing : MirrorState::kBehind;
    for (const auto& element : range) {
      const auto map = shown.maps.find(std::invoke(name_of, element));
      if (map == shown.maps.end()) continue;
      if (map->second.copy == nullptr) state = map->second.state;
      Add(map->second.copy);
    }
    if (maps.size() != range.size()) {
      // It is Redis that says if a map is absent, and a call with no mirrored map is not counted.
      if (!maps.empty()) Count(MirrorState::kPartly);
      return false;
    }
    if (state != MirrorState::kServing) Count(state);
    return state == MirrorState::kServing;
  }

  void Count(MirrorState cause) const { ++reader_.fallbacks_.at(static_cast<size_t>(cause)); }

  // A copy that has been dropped is still of one moment, but not beside another.
  bool AllFollowTheLog() const {
    return local_maps().size() == 1 ||
           std::ranges::all_of(local_maps(), [](LocalMap* map) { return map->published.load(); });
  }

  absl::Status LoseCopies(std::optional<MirrorState> cause) {
    if (cause) Count(*cause);
    lost_copies_ = true;
    return absl::CancelledError();
  }

  absl::Status Reopen() override {
    const bool can_serve = pipeline_.empty() ? OpenNames(names_) : ReopenFollowed();
    return can_serve ? absl::OkStatus() : LoseCopies(std::nullopt);
  }

  bool ReopenFollowed() {
    return reader_.mirror_.WithShown([&](const Mirror::Shown& shown, bool) {
      for (size_t i = 0; i < maps.size(); ++i) {
        if (!version->maps[i].is_followed()) continue;
        const auto map = shown.maps.find(version->maps[i].name);
        if (map == shown.maps.end() || map->second.copy == nullptr) return false;
        Replace(i, map->second.copy);
      }
      return true;
    });
  }

  // Only if the copies went between the call's arrival and its lookups.
  absl::Status FallBack(const OpContext& context) {
    if (pipeline_.empty()) {
      fallback_ = reader_.redis_.ReadNames(names_);
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(fallback_, reader_.redis_.ReadVersion(pipeline_, version->number));
    absl::Status found = fallback_->AwaitVersion(context);
    if (found.ok() ? fallback_->version->maps == version->maps : !absl::IsNotFound(found)) {
      return found;
    }
    return Error(Reason::kStoreUnavailable, "the version's maps were deleted during the call");
  }

  const MirrorReader& reader_;
  std::span<const std::string> names_;
  // Empty for a reading of names.
  std::string pipeline_;
  bool lost_copies_ = false;
  std::unique_ptr<MapReading> fallback_;
};

std::unique_ptr<MapReading> MirrorReader::ReadNames(std::span<const std::string> names) const {
  auto reading = std::make_unique<Reading>(*this);
  if (!names.empty() && reading->OpenNames(names)) return reading;
  return redis_.ReadNames(names);
}

absl::StatusOr<std::unique_ptr<MapReading>> MirrorReader::ReadVersion(std::string_view name,
                                                                      int64_t number) const {
  auto reading = std::make_unique<Reading>(*this);
  if (reading->OpenVersion(name, number)) return reading;
  return redis_.ReadVersion(name, number);
}

}  // namespace tensorops
