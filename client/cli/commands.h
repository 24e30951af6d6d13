#pragma once

#include "client/cli/command_line.h"

// Each of these is defined in the file of its name.
namespace tensorops::cli {

void AddOpCommands(const Command& root);
void AddServerCommands(const Command& root);

void AddMapCommands(const Command& map);
void AddTransferCommands(const Command& map);
void AddEntryCommands(const Command& map);

void AddPipelineCommands(const Command& pipeline);

}  // namespace tensorops::cli
