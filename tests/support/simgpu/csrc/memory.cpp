#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <list>
#include <mutex>
#include <set>

#include "records.h"
#include "regions.h"

namespace sim {

constexpr uintptr_t FAR = 1ull << 60;  // set in device addresses, so that the host faults on them
constexpr size_t ALIGNMENT = 512;

static void* on_host(const void* address) { return (void*)((uintptr_t)address & ~FAR); }

static void* aligned_bytes(size_t nbytes) {
  void* bytes = aligned_alloc(ALIGNMENT, (nbytes / ALIGNMENT + 1) * ALIGNMENT);
  TORCH_CHECK_WITH(OutOfMemoryError, bytes, "out of memory: tried to allocate ", nbytes, " bytes");
  return bytes;
}

static std::string stream_name(Lane lane) {
  return lane < DEVICES ? "the default stream" : "stream " + std::to_string(lane);
}

struct Access {
  std::string name;
  Lane lane;
  uint64_t tick;
  bool is_write;
  Region region;
};

// One allocation. A caching allocator would hand it straight back to the stream that it came from.
struct Block {
  std::shared_ptr<void> bytes;
  size_t nbytes;
  c10::DeviceIndex device;
  Lane lane;
  std::set<Lane> recorded;
  std::list<Access> accesses;  // those that may not have ended
};

struct Gauge {
  int64_t current = 0, peak = 0;
  void add(int64_t nbytes) { peak = std::max(peak, current += nbytes); }
};

// A freed block that can't be used again before the streams recorded on it have got this far.
struct Held {
  c10::DeviceIndex device;
  size_t nbytes;
  std::vector<std::pair<Lane, uint64_t>> until;
};

static struct Memory {
  std::mutex mutex;
  bool has_allocated = false;
  Gauge allocated[DEVICES], active[DEVICES];  // the second counts held blocks too
  std::list<Held> held;
  std::map<const char*, size_t> pinned;
  std::map<const char*, Block*> blocks;  // the live ones, by their address on the host
}& memory = *new Memory;

// As on a GPU that is far behind its host: a block is held until the host knows it to be idle.
static void release_held(const Clock& known) {
  memory.held.remove_if([&](const Held& held) {
    for (auto [lane, tick] : held.until) {
      if (!known.covers(lane, tick)) return false;
    }
    memory.active[held.device].add(-held.nbytes);
    return true;
  });
}

static void free_block(void* context) {
  std::unique_ptr<Block> block((Block*)context);
  Clock known = known_to_host(), before_reuse = clock_of(block->lane);
  before_reuse.join(known);
  std::lock_guard lock(memory.mutex);
  memory.blocks.erase((char*)block->bytes.get());
  for (auto& access : block->accesses) {
    if (!block->recorded.count(access.lane) && !before_reuse.covers(access.lane, access.tick)) {
      report(c10::str("freed: ", block->nbytes, " bytes go back to ", stream_name(block->lane),
                      " while ", access.name, " on ", stream_name(access.lane), " may use them"));
      break;
    }
  }
  Held held{block->device, block->nbytes, {}};
  for (Lane lane : block->recorded) {
    if (lane != block->lane) held.until.emplace_back(lane, clock_of(lane).at(lane));
  }
  memory.allocated[block->device].add(-block->nbytes);
  if (held.until.empty()) {
    memory.active[block->device].add(-block->nbytes);
  } else {
    memory.held.push_back(held);
  }
}

static Block* block_of(const c10::DataPtr& data) { return data.cast_context<Block>(free_block); }

// The block under a storage, even one that doesn't own it. The caller holds the lock.
static Block* block_under(const c10::Storage& storage) {
  if (Block* block = block_of(storage.data_ptr())) return block;
  auto* address = (const char*)on_host(storage.data());
  auto after = memory.blocks.upper_bound(address);
  if (after == memory.blocks.begin()) return nullptr;
  auto [start, block] = *std::prev(after);
  return address < start + block->nbytes ? block : nullptr;
}

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device(SIM, current_device());
    memory.has_allocated = true;
    if (!nbytes) return {nullptr, device};
    void* bytes = memset(aligned_bytes(nbytes), 0xFF, nbytes);  // NaN, in every float type
    Lane lane = lane_of(current_stream());
    auto* block = new Block{{bytes, free}, nbytes, device.index(), lane, {}, {}};
    // Whatever the stream has been given may be using these bytes for a tensor that is now freed.
    block->accesses.push_back(
        {"the memory's last owner", lane, clock_of(lane).at(lane), true, Region(nbytes)});
    std::lock_guard lock(memory.mutex);
    if (!memory.held.empty()) release_held(known_to_host());
    memory.blocks[(char*)bytes] = block;
    memory.allocated[device.index()].add(nbytes);
    memory.active[device.index()].add(nbytes);
    return {(void*)((uintptr_t)bytes | FAR), block, free_block, device};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(on_host(to), on_host(from), nbytes);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(memory.mutex);
    release_held(known_to_host());
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto fill = [](auto& stat, const Gauge& gauge) {
      stat[0].current = gauge.current;
      stat[0].peak = gauge.peak;
    };
    fill(stats.allocated_bytes, memory.allocated[device]);
    fill(stats.active_bytes, memory.active[device]);
    fill(stats.reserved_bytes, memory.active[device]);
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(memory.mutex);
    release_held(known_to_host());
    for (Gauge* gauge : {&memory.allocated[device], &memory.active[device]}) {
      gauge->peak = gauge->current;
    }
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, stream);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    count("pinned", "allocation");
    void* bytes = aligned_bytes(nbytes);
    std::lock_guard lock(memory.mutex);
    memory.pinned[(char*)bytes] = nbytes;
    return {bytes, bytes, unpin, at::kCPU};
  }

  static void unpin(void* bytes) {
    std::lock_guard lock(memory.mutex);
    memory.pinned.erase((char*)bytes);
    free(bytes);
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }
};

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(memory.mutex);
  auto after = memory.pinned.upper_bound((const char*)address);
  if (after == memory.pinned.begin()) return false;
  auto [start, nbytes] = *std::prev(after);
  return address <= start + nbytes;
}

bool has_allocated() { return memory.has_allocated; }

at::Tensor host_view(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  const c10::Storage& storage = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(!tensor.numel() || needed <= storage.nbytes(),
              "illegal memory access: the storage has been freed");
  std::unique_lock lock(memory.mutex);
  Block* block = block_under(storage);
  lock.unlock();
  using Owner = std::shared_ptr<void>;
  c10::DataPtr data(on_host(storage.data()), new Owner(block ? block->bytes : nullptr),
                    [](void* owner) { delete (Owner*)owner; }, at::kCPU);
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

static void note_access(const Ticket& ticket, const std::string& name, const at::Tensor& tensor,
                        bool is_write, const Clock& known) {
  if (!tensor.defined() || !tensor.is_privateuseone() || !tensor.numel()) return;
  Block* block = block_under(tensor.storage());
  if (!block) return;
  Region region(tensor, (char*)on_host(tensor.storage().data()) - (char*)block->bytes.get());
  block->accesses.remove_if([&](const Access& old) {
    bool is_ordered = old.lane == ticket.lane || ticket.clock.covers(old.lane, old.tick);
    if (!is_ordered && (is_write || old.is_write) && region.overlaps(old.region)) {
      report(c10::str("race: ", name, is_write ? " writes" : " reads", " a block of ",
                      block->nbytes, " bytes on ", stream_name(ticket.lane), ", unordered with ",
                      old.name, " on ", stream_name(old.lane)));
      return true;
    }
    bool is_superseded =
        old.lane == ticket.lane && (is_write || !old.is_write) && region.contains(old.region);
    return is_superseded || known.covers(old.lane, old.tick);
  });
  block->accesses.push_back({name, ticket.lane, ticket.tick, is_write, region});
}

void note_accesses(const Ticket& ticket, const std::string& name, const Tensors& reads,
                   const Tensors& writes) {
  Clock known = waited_for_by_host();
  std::lock_guard lock(memory.mutex);
  for (auto& tensor : reads) note_access(ticket, name, tensor, false, known);
  for (auto& tensor : writes) note_access(ticket, name, tensor, true, known);
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  std::lock_guard lock(memory.mutex);
  if (Block* block = block_of(data)) block->recorded.insert(lane_of(stream));
}

}  // namespace sim
