#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "client/io/literal.h"
#include "core/base/status.h"

// Reads the objects of a scenario's JSON, and refuses what does not belong in them.
namespace tensorops::load {

using cli::Literal;

template <typename Items>
auto FindNamed(const Items& items, std::string_view name) {
  return std::find_if(std::begin(items), std::end(items),
                      [&](const auto& item) { return item.name == name; });
}

inline absl::Status Mismatch(std::string_view path, const Literal& value, std::string_view needed) {
  std::string found = value.kind == Literal::Kind::kWord ? value.text : Quoted(value.text);
  if (value.kind == Literal::Kind::kNull) found = "null";
  if (value.kind == Literal::Kind::kList) found = "a list";
  if (value.kind == Literal::Kind::kObject) found = "an object";
  return InvalidArgument("{} is {}, but needs {}", path, found, needed);
}

// The members of one object. A target is left alone if its key is absent.
class Members {
 public:
  static absl::StatusOr<Members> Of(std::string_view what, const Literal& object) {
    if (object.kind != Literal::Kind::kObject) return Mismatch(what, object, "an object");
    std::set<std::string_view> seen;
    for (const Literal& member : object.items) {
      if (!seen.insert(member.name).second) {
        return InvalidArgument("{} has {} twice", what, Quoted(member.name));
      }
    }
    return Members(object);
  }

  // Null if it is absent.
  const Literal* Find(std::string_view key) {
    known_.push_back(key);
    const auto member = FindNamed(object_.items, key);
    return member == object_.items.end() ? nullptr : &*member;
  }

  bool Has(std::string_view key) const {
    return FindNamed(object_.items, key) != object_.items.end();
  }

  template <typename T>
  absl::Status Read(std::string_view key, T& target, T least, T most) {
    const Literal* const value = Find(key);
    if (value == nullptr) return absl::OkStatus();
    constexpr bool kWhole = std::is_integral_v<T>;
    double number = 0;
    if (value->kind != Literal::Kind::kWord || !absl::SimpleAtod(value->text, &number) ||
        !(number >= static_cast<double>(least) && number <= static_cast<double>(most)) ||
        (kWhole && number != std::floor(number))) {
      return Mismatch(key, *value,
                      fmt::format("a {}number from {} to {}", kWhole ? "whole " : "", least, most));
    }
    target = static_cast<T>(number);
    return absl::OkStatus();
  }

  absl::Status Read(std::string_view key, std::string& target) {
    const Literal* const value = Find(key);
    if (value == nullptr) return absl::OkStatus();
    if (value->kind != Literal::Kind::kString || value->text.empty()) {
      return Mismatch(key, *value, "a name in quotes");
    }
    target = value->text;
    return absl::OkStatus();
  }

  absl::Status Read(std::string_view key, bool& target) {
    const Literal* const value = Find(key);
    if (value == nullptr) return absl::OkStatus();
    if (value->kind != Literal::Kind::kWord || (value->text != "true" && value->text != "false")) {
      return Mismatch(key, *value, "true or false");
    }
    target = value->text == "true";
    return absl::OkStatus();
  }

  // A misspelt key would otherwise run a different test from the one that was meant.
  absl::Status RefuseOthers() const {
    for (const Literal& member : object_.items) {
      if (std::find(known_.begin(), known_.end(), member.name) == known_.end()) {
        return InvalidArgument("{} is not a key here; the keys are {}", Quoted(member.name),
                               fmt::join(known_, ", "));
      }
    }
    return absl::OkStatus();
  }

 private:
  explicit Members(const Literal& object) : object_(object) {}

  const Literal& object_;
  std::vector<std::string_view> known_;
};

}  // namespace tensorops::load
