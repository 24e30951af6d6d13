#pragma once

#include <string>

#include "client/load/runner.h"

namespace tensorops::load {

// A page that has no scripts and fetches nothing, so it shows as a CI artifact or an attachment.
std::string HtmlReport(const Report& report);

}  // namespace tensorops::load
