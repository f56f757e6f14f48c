// What makes the simulator a `torch.accelerator`: devices, events, generators and storages.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Storage.h>

namespace sim {

const at::Generator& default_generator(c10::DeviceIndex device);

// The CPU generator that draws a device generator's numbers.
at::Generator host_generator(const at::Generator& generator);

void resize_storage(const c10::Storage& storage, size_t nbytes, bool keeps_values);

}  // namespace sim
