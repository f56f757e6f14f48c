// The bytes of a block that a strided tensor covers.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

namespace sim {

// Runs of `run` bytes, which lie between `begin` and `end`.
struct Region {
  size_t begin = 0, end = 0, run = 0;
  std::vector<std::pair<size_t, size_t>> repeats;  // each a stride in bytes, and a count

  explicit Region(size_t nbytes) : end(nbytes), run(nbytes) {}

  // The tensor's storage begins `start` bytes into the block.
  Region(const at::Tensor& tensor, size_t start) : run(tensor.itemsize()) {
    std::vector<std::pair<size_t, size_t>> dims;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
        dims.emplace_back(tensor.stride(dim) * run, tensor.size(dim));
      }
    }
    std::sort(dims.begin(), dims.end());
    begin = start + tensor.storage_offset() * run;
    end = begin + run;
    for (auto [stride, count] : dims) {
      end += stride * (count - 1);
      if (repeats.empty() && stride == run) {
        run *= count;
      } else {
        repeats.emplace_back(stride, count);
      }
    }
  }

  bool operator==(const Region&) const = default;

  // May say no for a region with gaps.
  bool contains(const Region& other) const {
    return repeats.empty() ? begin <= other.begin && other.end <= end : *this == other;
  }

  // Exact, because boxes of one tensor interleave without touching.
  bool overlaps(const Region& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    if (contains(other) || other.contains(*this)) return true;
    std::vector<size_t> ours = starts(), theirs = other.starts();
    for (size_t i = 0, j = 0; i < ours.size() && j < theirs.size();) {
      if (ours[i] + run <= theirs[j]) {
        i++;
      } else if (theirs[j] + other.run <= ours[i]) {
        j++;
      } else {
        return true;
      }
    }
    return false;
  }

  std::vector<size_t> starts() const {
    std::vector<size_t> all{begin};
    for (auto [stride, count] : repeats) {
      size_t inner = all.size();
      for (size_t i = inner; i < inner * count; i++) all.push_back(all[i - inner] + stride);
    }
    if (!std::is_sorted(all.begin(), all.end())) std::sort(all.begin(), all.end());
    return all;
  }
};

}  // namespace sim
