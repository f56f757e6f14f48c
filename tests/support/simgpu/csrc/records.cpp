#include "records.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace sim {

// State is never destroyed, here or in the other files: tensors are still freed during exit.
static struct Records {
  std::mutex mutex;
  Counts counts;
  std::vector<std::vector<std::string>> held;  // the innermost is last
}& records = *new Records;

void count(const char* kind, const std::string& name) {
  std::lock_guard lock(records.mutex);
  ++records.counts[{kind, name}];
}

void count_with_thread(const char* kind, const std::string& name) {
  count(kind, gettid() == getpid() ? name : name + ", on another thread");
}

Counts take_counts() {
  std::lock_guard lock(records.mutex);
  return std::exchange(records.counts, {});
}

void report(const std::string& text) {
  std::lock_guard lock(records.mutex);
  if (!records.held.empty()) return records.held.back().push_back(text);
  const char* folder = getenv("SIM_REPORTS");
  FILE* file = folder ? fopen((folder + ("/" + std::to_string(getpid()))).c_str(), "a") : nullptr;
  fprintf(file ? file : stderr, "%s\n", text.c_str());
  if (file) fclose(file);
}

void hold_reports() {
  std::lock_guard lock(records.mutex);
  records.held.emplace_back();
}

std::vector<std::string> release_reports() {
  std::lock_guard lock(records.mutex);
  auto reports = std::move(records.held.back());
  records.held.pop_back();
  return reports;
}

}  // namespace sim
