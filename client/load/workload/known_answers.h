#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "client/load/workload/call_kind.h"
#include "core/base/bytes.h"
#include "core/base/mutex.h"
#include "core/tensor/shape.h"
#include "tensorops/pipeline.h"

namespace tensorops::load {

// Checks a named pipeline's replies against each other: the same inputs, version and maps must give
// the same outputs. Thread-safe.
class KnownAnswers {
 public:
  struct Rules {
    // The version that the calls ask for, or zero.
    int64_t version = 0;
    // Whether writes or a reload may change an answer. It is then wrong only to change back.
    bool may_change = false;
    // Whether a version always reads the same maps.
    bool maps_follow_version = false;
  };

  explicit KnownAnswers(Rules rules) : rules_(rules) {}

  // `sample` identifies the inputs. The first reply for a sample is stored, and counts as
  // unchecked.
  Answer Compare(size_t sample, Clock::time_point sent, const VersionedResult& reply) {
    if (rules_.version != 0 && reply.version != rules_.version) return Answer::kWrong;
    const size_t outputs = Digest(reply.outputs);
    const Lock lock(mutex_);
    if (rules_.maps_follow_version &&
        maps_by_version_.try_emplace(reply.version, reply.map_ids).first->second != reply.map_ids) {
      return Answer::kWrong;
    }
    const auto [entry, is_new] =
        known_.try_emplace({sample, reply.version, reply.map_ids}, Known{outputs, Clock::now()});
    Known& known = entry->second;
    if (is_new) return Answer::kUnchecked;
    if (outputs == known.outputs) return Answer::kRight;
    if (!rules_.may_change) return Answer::kWrong;
    // A call sent before the change was seen may have the old answer.
    if (sent <= known.since) return Answer::kUnchecked;
    if (outputs == known.earlier) return Answer::kWrong;
    known = {outputs, Clock::now(), known.outputs};
    return Answer::kUnchecked;
  }

 private:
  struct Known {
    size_t outputs;
    Clock::time_point since;
    std::optional<size_t> earlier = {};
  };

  // Only digests are stored, since replies are large and each new version adds more.
  static size_t Digest(const ByName<Tensor>& outputs) {
    const std::hash<std::string_view> hash;
    std::string parts;
    for (const auto& [name, tensor] : outputs) {
      parts += name + TypeText(tensor);
      if (tensor.dtype() != DType::kString) {
        AppendRaw(parts, hash(tensor.bytes()));
      } else {
        for (const std::string_view text : tensor.values<std::string_view>())
          AppendRaw(parts, hash(text));
      }
    }
    return hash(parts);
  }

  const Rules rules_;
  Mutex mutex_;
  std::map<int64_t, ByName<uint64_t>> maps_by_version_ ABSL_GUARDED_BY(mutex_);
  std::map<std::tuple<size_t, int64_t, ByName<uint64_t>>, Known> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::load
