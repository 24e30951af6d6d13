#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "client/load/workload/call_kind.h"
#include "core/base/bytes.h"
#include "core/base/mutex.h"
#include "core/tensor/shape.h"
#include "core/tensor/tolerance.h"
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
    // If so, floats need match only to the default tolerance of a check, since servers with other
    // processors or numbers of threads may round them otherwise.
    bool runs_model = false;
  };

  explicit KnownAnswers(Rules rules) : rules_(rules) {}

  // `sample` identifies the inputs. The first reply for a sample is stored, and counts as
  // unchecked.
  Answer Compare(size_t sample, Clock::time_point sent, const VersionedResult& reply) {
    if (rules_.version != 0 && reply.version != rules_.version) return Answer::kWrong;
    const Outputs outputs = Summarize(reply.outputs);
    const Lock lock(mutex_);
    if (rules_.maps_follow_version &&
        maps_by_version_.try_emplace(reply.version, reply.map_ids).first->second != reply.map_ids) {
      return Answer::kWrong;
    }
    const auto [entry, is_new] =
        known_.try_emplace({sample, reply.version, reply.map_ids}, Known{outputs, Clock::now()});
    Known& known = entry->second;
    if (is_new) return Answer::kUnchecked;
    if (outputs.Match(known.outputs)) return Answer::kRight;
    if (!rules_.may_change) return Answer::kWrong;
    // A call sent before the change was seen may have the old answer.
    if (sent <= known.since) return Answer::kUnchecked;
    if (known.earlier && outputs.Match(*known.earlier)) return Answer::kWrong;
    known = {outputs, Clock::now(), known.outputs};
    return Answer::kUnchecked;
  }

 private:
  struct Outputs {
    bool Match(const Outputs& known) const {
      const PipelineCheck check;
      const Tolerance tolerance = {check.rtol, check.atol};
      return digest == known.digest &&
             std::ranges::equal(scores, known.scores, [&](double given, double expected) {
               return tolerance.Allows(given, expected);
             });
    }

    // Of all but the elements in `scores`.
    size_t digest;
    std::vector<double> scores;
  };

  struct Known {
    Outputs outputs;
    Clock::time_point since;
    std::optional<Outputs> earlier = {};
  };

  // All but scores are stored as a digest, since replies are large and each new version adds more.
  Outputs Summarize(const ByName<Tensor>& outputs) const {
    std::vector<double> scores;
    const std::hash<std::string_view> hash;
    std::string parts;
    for (const auto& [name, tensor] : outputs) {
      parts += name + TypeText(tensor);
      if (rules_.runs_model && IsFloat(tensor.dtype())) {
        const Tensor wide = *ConvertNumbers(tensor, DType::kDouble);
        std::ranges::copy(wide.values<double>(), std::back_inserter(scores));
      } else if (tensor.dtype() != DType::kString) {
        AppendRaw(parts, hash(tensor.bytes()));
      } else {
        for (const std::string_view text : tensor.values<std::string_view>())
          AppendRaw(parts, hash(text));
      }
    }
    return {hash(parts), std::move(scores)};
  }

  const Rules rules_;
  Mutex mutex_;
  std::map<int64_t, ByName<uint64_t>> maps_by_version_ ABSL_GUARDED_BY(mutex_);
  std::map<std::tuple<size_t, int64_t, ByName<uint64_t>>, Known> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::load
