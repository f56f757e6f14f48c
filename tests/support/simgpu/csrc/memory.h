// Device and pinned memory, and the checks for races on it.
#pragma once

#include <ATen/core/Tensor.h>

#include "streams.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
bool has_allocated();

// A CPU tensor on a device tensor's bytes. It keeps them from being unmapped, not from being freed.
at::Tensor host_view(const at::Tensor& tensor);

// Notes what an operation reads and writes, and reports the accesses that it is not ordered with.
void note_accesses(const Ticket& ticket, const std::string& name, const Tensors& reads,
                   const Tensors& writes);

void record_stream(const c10::DataPtr& data, c10::Stream stream);

}  // namespace sim
