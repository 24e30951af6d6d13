#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

namespace tensorops {

// A sorted map by name whose copies share their entries. So a copy costs a pointer for each entry,
// and what an edit has changed is found without reading the rest. Only operator[] gives write
// access. Different copies may be used on different threads.
template <typename Value>
class SharedMap {
 public:
  using value_type = std::pair<const std::string, Value>;

 private:
  using Entries = std::vector<std::shared_ptr<const value_type>>;

 public:
  class const_iterator {
   public:
    using iterator_category = std::forward_iterator_tag;
    using value_type = SharedMap::value_type;
    using difference_type = ptrdiff_t;
    using pointer = const value_type*;
    using reference = const value_type&;

    const_iterator() = default;
    explicit const_iterator(Entries::const_iterator place) : place_(place) {}

    reference operator*() const { return **place_; }
    pointer operator->() const { return place_->get(); }
    const_iterator& operator++() { return *this = const_iterator(place_ + 1); }
    const_iterator operator++(int) { return std::exchange(*this, const_iterator(place_ + 1)); }
    bool operator==(const const_iterator&) const = default;

   private:
    Entries::const_iterator place_;
  };

  // Either value is null if that map lacks the name.
  struct Change {
    const std::string& name;
    const Value* before;
    const Value* after;
  };

  const_iterator begin() const { return const_iterator(entries_.begin()); }
  const_iterator end() const { return const_iterator(entries_.end()); }
  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }

  // Null if there is none.
  const Value* Find(std::string_view name) const {
    const auto place = LowerBound(name);
    return IsAt(place, name) ? &(*place)->second : nullptr;
  }
  // The name must be there.
  const Value& at(std::string_view name) const { return *Find(name); }
  bool contains(std::string_view name) const { return Find(name) != nullptr; }

  // Puts a copy of the value, or a new one, in this map alone. Earlier references to that value
  // end, and this one may be written to until the map is copied. Names are quickest added in order.
  Value& operator[](std::string_view name) {
    auto place = entries_.begin() + (LowerBound(name) - entries_.cbegin());
    const bool is_new = !IsAt(place, name);
    const auto entry = is_new ? std::make_shared<value_type>(name, Value())
                              : std::make_shared<value_type>(**place);
    if (is_new) place = entries_.emplace(place);
    *place = entry;
    return entry->second;
  }

  void erase(std::string_view name) {
    if (const auto place = LowerBound(name); IsAt(place, name)) entries_.erase(place);
  }

  // The entries that the two maps do not share, in order. Their values may still be equal.
  friend std::vector<Change> ChangesBetween(const SharedMap& before, const SharedMap& after) {
    std::vector<Change> changes;
    auto old = before.entries_.begin();
    auto next = after.entries_.begin();
    while (true) {
      std::tie(old, next) = std::mismatch(old, before.entries_.end(), next, after.entries_.end());
      const bool has_old = old != before.entries_.end();
      const bool has_next = next != after.entries_.end();
      if (!has_old && !has_next) return changes;
      const int order = !has_next ? -1 : !has_old ? 1 : (*old)->first.compare((*next)->first);
      Change change{(order < 0 ? *old : *next)->first, nullptr, nullptr};
      if (order <= 0) change.before = &(*old++)->second;
      if (order >= 0) change.after = &(*next++)->second;
      changes.push_back(change);
    }
  }

  friend bool operator==(const SharedMap& left, const SharedMap& right) {
    return std::ranges::equal(
        left.entries_, right.entries_,
        [](const auto& one, const auto& other) { return one == other || *one == *other; });
  }

 private:
  Entries::const_iterator LowerBound(std::string_view name) const {
    return std::ranges::partition_point(entries_,
                                        [&](const auto& entry) { return entry->first < name; });
  }
  bool IsAt(Entries::const_iterator place, std::string_view name) const {
    return place != entries_.end() && (*place)->first == name;
  }

  Entries entries_;
};

}  // namespace tensorops
