#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// An event is the clock of the stream on which it was last recorded.
static struct Events {
  std::mutex mutex;  // one thread may poll an event while another records it

  Clock read(void* event) {
    std::lock_guard lock(mutex);
    return event ? *(Clock*)event : Clock{};
  }

  void write(void** event, Clock clock) {
    std::lock_guard lock(mutex);
    if (!*event) *event = new Clock;
    *(Clock*)*event = std::move(clock);
  }
}& events = *new Events;

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(SIM, current_device()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device() = or_current(device.index());
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  void synchronizeDevice(DeviceIndex device) const override {
    host_wait(clock_of_device(device), "synchronize");
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getNewStream(Device device, int) const override { return new_stream(device.index()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return new_stream(device.index());
  }
  Stream exchangeStream(Stream stream) const override {
    Stream old = current_stream(stream.device_index());
    set_current_stream(stream);
    return old;
  }
  bool queryStream(const Stream& stream) const override {
    return host_poll(clock_of(lane_of(stream)), "Stream.query");
  }
  void synchronizeStream(const Stream& stream) const override {
    host_wait(clock_of(lane_of(stream)), "Stream.synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    events.write(event, clock_of(lane_of(stream)));
  }
  void block(void* event, const Stream& stream) const override {
    follow(stream, events.read(event));
  }
  bool queryEvent(void* event) const override {
    return host_poll(events.read(event), "Event.query");
  }
  void synchronizeEvent(void* event) const override {
    host_wait(events.read(event), "Event.synchronize");
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }  // it has no clock
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete (Clock*)event; }
};

struct Random : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  explicit Random(DeviceIndex device)
      : GeneratorImpl(Device(SIM, device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Random* clone_impl() const override {
    auto* copy = new Random(device().index());
    copy->host = host.clone();
    return copy;
  }
};

const at::Generator& default_generator(DeviceIndex device) {
  static auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < DEVICES; index++) all->push_back(at::make_generator<Random>(index));
    return all;
  }();
  return generators->at(or_current(device));
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == SIM,
              "Expected a 'sim' device type for generator but found '", generator.device(), "'");
  return generator.get<Random>()->host;
}

static at::Tensor first_bytes(const c10::Storage& storage, int64_t nbytes) {
  auto bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({nbytes});
  return bytes;
}

void resize_storage(const c10::Storage& storage, size_t nbytes, bool keeps_values) {
  c10::DeviceGuard guard(storage.device());
  c10::Storage fresh({}, nbytes, device_allocator(), true);
  if (size_t kept = keeps_values ? std::min(nbytes, storage.nbytes()) : 0) {
    first_bytes(fresh, kept).copy_(first_bytes(storage, kept));
  }
  storage.set_data_ptr_noswap(std::move(fresh.mutable_data_ptr()));
  storage.set_nbytes(nbytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(DeviceIndex device) const override {
    return at::make_generator<Random>(or_current(device));
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes, true);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

static const bool is_registered = [] {
  c10::SetAllocator(SIM, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace sim
