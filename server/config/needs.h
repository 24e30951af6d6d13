#pragma once

#include <algorithm>
#include <array>
#include <string_view>

// What a method needs of the server. Its access check, its limits and its threads follow from this.
namespace tensorops::server {

// Each role may do all that the ones before it may.
enum class Role { kNone, kPredict, kReadOnly, kReadWrite };

// What users call the roles after kNone, in their order.
constexpr std::array<std::string_view, 3> kRoleNames = {"predict", "read-only", "read-write"};

constexpr std::string_view NameOfRole(Role role) {
  return kRoleNames[static_cast<size_t>(role) - 1];
}

// kNone if there is no such role.
constexpr Role RoleNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kRoleNames, name);
  return found == kRoleNames.end() ? Role::kNone
                                   : static_cast<Role>(found - kRoleNames.begin() + 1);
}

enum class Cost {
  // Always handled on the thread that the request arrives on. Only for open methods, whose requests
  // are tiny.
  kNegligible,
  // The handler declares each request's work, and little work is done on that thread too.
  kDeclared,
  kLarge,
  // A transfer, at background priority. The handler does one small piece at a time.
  kBulk,
};

// This is what decides whether a handler may block: a write always may, and a read if the store is
// remote. Those get threads of their own. No other handler may.
enum class StoreUse { kNone, kReads, kWrites };

// What a method requires of its caller and of the server. No member has a default, so that no
// method is open, or blocks, by oversight.
struct Needs {
  constexpr Needs(Role least_role, Cost its_cost, StoreUse store_use)
      : role(least_role), cost(its_cost), store(store_use) {}

  // A method open to kNone does not count against the limits.
  Role role;
  Cost cost;
  StoreUse store;
};

constexpr Needs kOpenToAll(Role::kNone, Cost::kNegligible, StoreUse::kNone);
constexpr Needs kStateless(Role::kReadOnly, Cost::kDeclared, StoreUse::kNone);
constexpr Needs kLargeStateless(Role::kReadOnly, Cost::kLarge, StoreUse::kNone);
constexpr Needs kPrediction(Role::kPredict, Cost::kDeclared, StoreUse::kReads);
constexpr Needs kPipelineMetadata(Role::kPredict, Cost::kLarge, StoreUse::kReads);
constexpr Needs kSmallRead(Role::kReadOnly, Cost::kDeclared, StoreUse::kReads);
constexpr Needs kLargeRead(Role::kReadOnly, Cost::kLarge, StoreUse::kReads);
constexpr Needs kBulkRead(Role::kReadOnly, Cost::kBulk, StoreUse::kReads);
constexpr Needs kWrite(Role::kReadWrite, Cost::kLarge, StoreUse::kWrites);
constexpr Needs kBulkWrite(Role::kReadWrite, Cost::kBulk, StoreUse::kWrites);

}  // namespace tensorops::server
