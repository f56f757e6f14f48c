// PyTorch's operators on the device. Each runs the CPU's kernel on views of the device's memory.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

#include "device.h"
#include "memory.h"
#include "records.h"

namespace sim {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;
using torch::jit::Stack;

static const c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::PrivateUse1);
static const c10::DispatchKeySet ON_HOST(c10::DispatchKey::CPU);

// Operators whose result the host must see before it goes on.
static const std::set<std::string> SYNCHRONOUS = {
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",
    "aten::equal",               "aten::nonzero",  "aten::masked_select",
    "aten::unique_consecutive",  "aten::unique_dim"};

// With the pointwise ones, the operators that fill outputs whose shapes are known beforehand.
static const std::set<std::string> QUEUEABLE = {
    "aten::addmm", "aten::amax", "aten::bmm",  "aten::cat", "aten::fill_", "aten::linalg_vector_norm",
    "aten::mean",  "aten::mm",   "aten::sum",  "aten::zero_"};

static thread_local bool is_in_fused_kernel = false;

static void count_kernel(const std::string& name) {
  if (!is_in_fused_kernel) count("kernels", name);
}

// Making and resizing tensors.

static Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<c10::Device> device, optional<bool> is_to_pin,
                    optional<at::MemoryFormat> format) {
  TORCH_CHECK(!is_to_pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), ON_DEVICE,
                                   c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<c10::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), ON_DEVICE,
                                           c10::dtype_or_default(dtype));
}

static void set_shape(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, int64_t offset,
                      bool keeps_values = true) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (strides.data()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  size_t needed =
      at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), offset);
  if (tensor.numel() && needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed, keeps_values);
  }
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef sizes,
                            optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) set_shape(tensor, sizes, {}, tensor.storage_offset());
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

static Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                           IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  set_shape(tensor, sizes, strides, offset);
  return tensor;
}

static void record_tensor_on_stream(Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

// Copies.

// A queued kernel runs on any thread, whatever that thread's modes are.
static void run_plainly(const Ticket& ticket, std::function<void()> kernel) {
  run_in_turn(ticket, [kernel = std::move(kernel)] {
    c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks);
    kernel();
  });
}

static Ticket launch_copy(c10::Stream stream, const Tensor& to, const Tensor& from) {
  Tensor target = host_view(to), source = host_view(from);
  Ticket ticket = launch(stream);
  note_accesses(ticket, "aten::copy_", {from}, {to});
  run_plainly(ticket, [target, source] { target.copy_(source); });
  return ticket;
}

static bool is_pinned_run(const Tensor& host) {
  return host.is_non_overlapping_and_dense() && is_pinned(host.const_data_ptr());
}

static void upload(const Tensor& to, const Tensor& from, bool non_blocking) {
  count("copies", "to device");
  Tensor values = from.clone();
  Ticket ticket = launch_copy(current_stream(to.device().index()), to, values);
  if (!non_blocking) {
    host_wait(ticket.clock, "copy to device");
  } else if (is_pinned_run(from) && from.dtype() == to.dtype()) {
    when_host_learns(ticket, [host = from.tensor_data(), values] {
      if (memcmp(host.const_data_ptr(), values.const_data_ptr(), host.nbytes())) {
        report("race: pinned memory was changed under a non-blocking copy");
      }
    });
  }
}

static void download(const Tensor& to, const Tensor& from, bool non_blocking) {
  count("copies", "to host");
  c10::Stream stream = current_stream(from.device().index());
  if (!non_blocking || !is_pinned_run(to)) {
    host_wait(launch_copy(stream, to.tensor_data(), from).clock, "copy to host");
    return;
  }
  // The target is NaN until the host has waited, so a missing wait shows in the values.
  Tensor values = to.clone();
  memset(to.data_ptr(), 0xFF, to.nbytes());
  when_host_learns(launch_copy(stream, values, from), [host = to.tensor_data(), values] {
    memcpy(host.data_ptr(), values.const_data_ptr(), host.nbytes());
  });
}

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!at::is_expandable_to(from.sizes(), to.sizes())) {
    host_view(to).copy_(host_view(from));  // for its error
  }
  if (!to.numel()) return to;
  if (from.is_cpu()) {
    upload(to, from, non_blocking);
  } else if (to.is_cpu()) {
    download(to, from, non_blocking);
  } else {
    // Between two devices, CUDA orders the copy with the current streams of both.
    count_kernel("aten::copy_");
    c10::Stream ours = current_stream(from.device().index());
    c10::Stream theirs = current_stream(to.device().index());
    if (ours != theirs) follow(ours, clock_of(lane_of(theirs)));
    Ticket ticket = launch_copy(ours, to, from);
    if (ours != theirs) follow(theirs, ticket.clock);
  }
  return to;
}

// Every other operator.

// A call's arguments, with host views in place of device tensors.
struct HostCall {
  Stack stack;
  Tensors reads, writes, written_views;
  optional<c10::Device> device;
  bool is_queueable;

  HostCall(const c10::OperatorHandle& op, const Stack& given) : stack(given) {
    const auto& schema = op.schema();
    is_queueable = op.hasTag(at::Tag::pointwise) || QUEUEABLE.count(schema.name());
    for (size_t i = 0; i < stack.size(); i++) convert(stack[i], schema.arguments()[i]);
    TORCH_CHECK(!mixes_devices_, "Expected all tensors to be on the same device, in ",
                schema.name());
    for (size_t i = 0; i < stack.size(); i++) {
      if (schema.arguments()[i].name() == "generator") {
        stack[i] = host_generator(stack[i].isNone() ? default_generator(device->index())
                                                    : stack[i].toGenerator());
        is_queueable = false;
      }
    }
    is_queueable &= writes.size() == 1 && writes[0].numel() && schema.returns().size() == 1;
  }

 private:
  std::map<void*, Tensor> views_;  // one for each tensor, as kernels compare their arguments
  bool mixes_devices_ = false;

  void convert(c10::IValue& value, const c10::Argument& argument) {
    if (value.isTensor()) {
      value = convert_tensor(value.toTensor(), argument);
    } else if (value.isDevice() && value.toDevice().type() == SIM) {
      device = value.toDevice();
      value = c10::Device(at::kCPU);
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) {
        if (list.get(i).isTensor()) list.set(i, convert_tensor(list.get(i).toTensor(), argument));
      }
      value = list;
    }
  }

  Tensor convert_tensor(const Tensor& tensor, const c10::Argument& argument) {
    if (!tensor.defined()) return tensor;
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    if (!tensor.is_privateuseone()) {  // as on CUDA, scalars and indices may be on the host
      mixes_devices_ |= (tensor.dim() > 0 || is_written) && argument.name() != "indices";
      Tensor snapshot = tensor.clone();  // the kernel may run later
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        snapshot.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return snapshot;
    }
    mixes_devices_ |= device && *device != tensor.device();
    device = tensor.device();
    Tensor& view = views_[tensor.unsafeGetTensorImpl()];
    if (!view.defined()) view = host_view(tensor);
    (is_written ? writes : reads).push_back(tensor);
    if (is_written) written_views.push_back(view);
    return view;
  }
};

// The argument that a result such as `self` or `out` stands for.
static c10::IValue aliased_argument(const c10::FunctionSchema& schema, size_t result,
                                    const Stack& given) {
  for (size_t i = 0; i < given.size(); i++) {
    const auto* alias = schema.arguments()[i].alias_info();
    if (alias && *alias == *schema.returns()[result].alias_info()) return given[i];
  }
  TORCH_CHECK(false, schema.name(), " returns an alias of no argument");
}

// Runs a kernel on this thread, and gives its results as device tensors.
static Stack run_now(const c10::OperatorHandle& op, const Stack& given, HostCall& call,
                     const Ticket& ticket, c10::Device device) {
  await_turn(ticket);
  auto end = c10::make_scope_exit([&] { finish(ticket); });
  op.redispatchBoxed(ON_HOST, &call.stack);
  Tensors made;
  for (size_t i = 0; i < call.writes.size(); i++) {
    const Tensor &out = call.writes[i], &view = call.written_views[i];
    if (out.sizes() != view.sizes()) {
      set_shape(out, view.sizes(), view.strides(), out.storage_offset(), false);
      host_view(out).copy_(view.clone());
      made.push_back(out);
    }
  }
  auto to_device = [&](const Tensor& result) {
    if (!result.defined()) return result;
    Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    made.push_back(
        empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {}));
    host_view(made.back()).copy_(dense);
    return made.back();
  };
  for (size_t i = 0; i < call.stack.size(); i++) {
    c10::IValue& result = call.stack[i];
    if (op.schema().returns()[i].alias_info()) {
      result = aliased_argument(op.schema(), i, given);
    } else if (result.isTensor()) {
      result = to_device(result.toTensor());
    } else if (result.isTensorList()) {
      c10::List<Tensor> list;
      for (auto& each : result.toTensorVector()) list.push_back(to_device(each));
      result = list;
    }
  }
  note_accesses(ticket, op.schema().name(), {}, made);
  return call.stack;
}

static void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to") {
    return op.redispatchBoxed(ON_HOST, stack);  // it touches no values
  }
  Stack given = torch::jit::pop(*stack, schema.arguments().size());
  HostCall call(op, given);
  c10::Stream stream = current_stream(call.device ? call.device->index() : -1);
  count_kernel(name);
  Ticket ticket = launch(stream);
  note_accesses(ticket, name, call.reads, call.writes);
  if (call.is_queueable) {
    run_plainly(ticket, [op, arguments = call.stack, out = call.written_views[0]]() mutable {
      auto sizes = out.sizes().vec();
      op.redispatchBoxed(ON_HOST, &arguments);
      TORCH_CHECK(out.sizes() == sizes, op.schema().name(), " was given an output of a wrong shape");
    });
    stack->push_back(aliased_argument(schema, 0, given));
    return;
  }
  for (auto& result : run_now(op, given, call, ticket, stream.device())) stack->push_back(result);
  if (SYNCHRONOUS.count(name)) host_wait(ticket.clock, name.c_str());
}

// Operators on many tensors, which CUDA runs as one kernel if the tensors are laid out alike.

static bool is_fusable(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  bool is_foreach = name.starts_with("aten::_foreach_");
  Tensors leading;
  for (auto& argument : arguments) {
    if (!argument.isTensorList()) continue;
    Tensors list = argument.toTensorVector();
    if (leading.empty()) leading = list;
    if (list.size() != leading.size()) return false;
    for (size_t i = 0; i < list.size(); i++) {
      const Tensor& tensor = list[i];
      const Tensor& model = name == "aten::_foreach_copy_" ? list[0] : leading[0];
      if (!tensor.is_privateuseone() || tensor.dtype() != model.dtype()) return false;
      if (!(is_foreach ? tensor.is_non_overlapping_and_dense() : tensor.is_contiguous())) {
        return false;
      }
      if (tensor.sizes() != leading[i].sizes()) return false;
      for (int64_t dim = 0; dim < tensor.dim(); dim++) {
        if (tensor.size(dim) > 1 && tensor.stride(dim) != leading[i].stride(dim)) return false;
      }
    }
  }
  return true;
}

static void run_fused(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  bool was_fused = is_in_fused_kernel;
  auto restore = c10::make_scope_exit([&] { is_in_fused_kernel = was_fused; });
  if (is_fusable(schema.name(), torch::jit::last(*stack, schema.arguments().size()))) {
    count_kernel(schema.name());
    is_in_fused_kernel = true;
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("record_stream", record_tensor_on_stream);
  library.impl("copy_", copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& op : dispatcher.getAllOpNames()) {
    std::string name = c10::toString(op);
    bool is_fused = (name.starts_with("aten::_foreach_") && !name.ends_with("out")) ||
                    name.starts_with("aten::_chunk_cat") ||
                    name == "aten::split_with_sizes_copy.out";
    auto composite = c10::DispatchKey::CompositeExplicitAutograd;
    if (is_fused && dispatcher.findOp(op)->hasKernelForDispatchKey(composite)) {
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_fused>());
    }
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace sim
