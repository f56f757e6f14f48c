// What the simulator tells tests: counts of work, and reports of mistakes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace sim {

using Counts = std::map<std::pair<std::string, std::string>, int64_t>;  // by kind and name

void count(const char* kind, const std::string& name);
void count_with_thread(const char* kind, const std::string& name);
Counts take_counts();

// Appends a line to this process's file in the folder $SIM_REPORTS, where it outlives the process.
void report(const std::string& text);

// Between these two, reports are kept in memory instead.
void hold_reports();
std::vector<std::string> release_reports();

}  // namespace sim
