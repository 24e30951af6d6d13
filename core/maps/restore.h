#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <map>
#include <string>

#include "core/maps/catalog_edits.h"

namespace tensorops {

// What a restore adds to a catalogue.
struct Restoration {
  // Gives the version the ids that `maps` has now.
  void Bind(PipelineVersion& version) const;

  // The id of a staged map for each name.
  std::map<std::string, uint64_t> maps = {};
  // Each binding has the name of one of `maps`. Unless it is followed, it has any id but zero.
  PipelineRecords pipelines = {};
  // Each column is one of `maps`.
  TableRecords tables = {};
  // Whether these take the places of those of the same names, or are ALREADY_EXISTS.
  bool replace = false;
};

// An edit, as those of catalog_edits.h. A pipeline is replaced with all its versions, but keeps its
// last number if that is the higher one.
absl::Status AddRestoration(const Restoration& restoration, CatalogContents& catalog);

}  // namespace tensorops
