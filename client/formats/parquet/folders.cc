#include "client/formats/parquet/folders.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "client/io/file.h"
#include "client/io/literal.h"
#include "core/base/status.h"

namespace tensorops::cli::parquet {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNullPartition = "__HIVE_DEFAULT_PARTITION__";
constexpr std::string_view kCommitted = "_committed_";
constexpr std::string_view kStarted = "_started_";

// Tables whose files also hold deleted or uncommitted rows, by the folder that holds their log.
constexpr std::pair<std::string_view, std::string_view> kTableLogs[] = {
    {"_delta_log", "a Delta table"},
    {".hoodie", "a Hudi table"},
    {"_spark_metadata", "the output of a Spark stream"}};

std::vector<std::string> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names, [](const std::string& left, const std::string& right) {
    return strverscmp(left.c_str(), right.c_str()) < 0;
  });
  return names;
}

absl::Status NotPlain(std::string_view relation, std::string_view table, const fs::path& log) {
  return InvalidArgument(
      "it {} {} ({}), whose files include deleted or uncommitted rows; read the table with its own "
      "engine, and write it as plain Parquet",
      relation, table, log.string());
}

absl::Status CheckHasNoLog(const fs::path& folder, std::string_view relation) {
  for (const auto& [log, table] : kTableLogs) {
    if (fs::exists(folder / log)) return NotPlain(relation, table, folder / log);
  }
  return absl::OkStatus();
}

absl::Status CheckNotIceberg(const fs::path& data) {
  const fs::path log = data.parent_path() / "metadata";
  const auto is_log = [](const std::string& name) { return name.ends_with(".metadata.json"); };
  if (data.filename() == "data" && fs::is_directory(log) &&
      std::ranges::any_of(NamesIn(log), is_log)) {
    return NotPlain("belongs to", "an Iceberg table", log);
  }
  return absl::OkStatus();
}

absl::Status CheckFinished(const fs::path& folder) {
  if (!fs::exists(folder / "_temporary")) return absl::OkStatus();
  return InvalidArgument("{} exists, so the job that writes it has not finished",
                         (folder / "_temporary").string());
}

absl::Status CheckFoldersAbove(fs::path inner) {
  for (bool is_partition = true; inner.has_relative_path(); inner = inner.parent_path()) {
    RETURN_IF_ERROR(CheckNotIceberg(inner));
    RETURN_IF_ERROR(CheckHasNoLog(inner.parent_path(), "is inside"));
    is_partition &= inner.filename().string().find('=') != std::string::npos;
    if (is_partition) RETURN_IF_ERROR(CheckFinished(inner.parent_path()));
  }
  return absl::OkStatus();
}

// Databricks writes _started_ID when a job begins, and _committed_ID, which lists the files that
// the job added and removed, when it ends. Each file has "tid-ID" in its name.
struct Commits {
  absl::Status Read(const fs::path& marker) {
    ASSIGN_OR_RETURN(Input input, Input::Open(marker));
    bool has_added = false;
    for (const Literal& list : ParseJson(input).value_or(Literal()).items) {
      has_added |= list.name == "added";
      if (list.name != "added" && list.name != "removed") continue;
      for (const Literal& file : list.items)
        (list.name == "added" ? added : removed).insert(file.text);
    }
    if (has_added) return absl::OkStatus();
    return InvalidArgument("{}: it does not list the files that were committed", marker.string());
  }

  bool Knows(const std::string& file) const {
    if (added.contains(file) || removed.contains(file)) return true;
    const size_t tag = file.find("tid-");
    if (tag == file.npos) return false;
    const std::string rest = file.substr(tag + std::strlen("tid-"));
    return jobs.contains(rest.substr(0, rest.find_first_not_of("0123456789")));
  }

  bool IsLive(const std::string& file) const {
    return added.contains(file) && !removed.contains(file);
  }

  std::set<std::string> jobs;
  std::set<std::string> added;
  std::set<std::string> removed;
};

absl::StatusOr<Commits> ReadCommits(const fs::path& folder, const std::vector<std::string>& names) {
  Commits commits;
  for (const std::string& name : names) {
    if (!name.starts_with(kCommitted) && !name.starts_with(kStarted)) continue;
    commits.jobs.insert(name.substr(name.rfind('_') + 1));
    if (name.starts_with(kCommitted)) RETURN_IF_ERROR(commits.Read(folder / name));
  }
  for (const std::string& file : commits.added) {
    if (commits.IsLive(file) && !fs::exists(folder / file)) {
      return InvalidArgument("it lacks {}, which a _committed_ file lists",
                             (folder / file).string());
    }
  }
  return commits;
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (std::string byte; !text.empty(); text.remove_prefix(1)) {
    if (text[0] == '%' && text.size() > 2 && absl::HexStringToBytes(text.substr(1, 2), &byte)) {
      decoded += byte;
      text.remove_prefix(2);
    } else {
      decoded += text[0];
    }
  }
  return decoded;
}

absl::Status Walk(const fs::path& root, const PartPath& here, std::vector<PartPath>& parts) {
  const fs::path folder = root / here.relative;
  RETURN_IF_ERROR(CheckHasNoLog(folder, "is"));
  RETURN_IF_ERROR(CheckFinished(folder));
  RETURN_IF_ERROR(CheckNotIceberg(folder / "data"));
  const std::vector<std::string> names = NamesIn(folder);
  ASSIGN_OR_RETURN(const Commits commits, ReadCommits(folder, names));
  for (const std::string& name : names) {
    // A partition's column may start with an underscore too.
    const size_t equals = name.find('=');
    if (name.starts_with('.') || (name.starts_with('_') && equals == name.npos)) continue;
    PartPath entry = {here.relative / name, here.partition};
    if (fs::is_directory(folder / name)) {
      if (equals != name.npos) {
        const std::string value = name.substr(equals + 1);
        entry.partition[PercentDecoded(name.substr(0, equals))] =
            value == kNullPartition ? std::nullopt : std::optional(PercentDecoded(value));
      }
      RETURN_IF_ERROR(Walk(root, entry, parts));
    } else if (commits.jobs.empty() || commits.IsLive(name)) {
      parts.push_back(std::move(entry));
    } else if (!commits.Knows(name)) {
      return InvalidArgument(
          "{}: no _committed_ file lists it, so it may be uncommitted; remove it, or remove the "
          "_started_ and _committed_ files to load every part",
          entry.relative.string());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<PartPath>> FindParts(const fs::path& folder) try {
  RETURN_IF_ERROR(CheckFoldersAbove(fs::canonical(folder)));
  std::vector<PartPath> parts;
  RETURN_IF_ERROR(Walk(folder, {}, parts));
  if (parts.empty()) return InvalidArgument("the folder has no committed parts");
  return parts;
} catch (const fs::filesystem_error& error) {
  return InvalidArgument("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace tensorops::cli::parquet
