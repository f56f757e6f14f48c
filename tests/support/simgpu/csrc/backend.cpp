// A c10d backend with ProcessGroupNCCL's rules for streams. A Python communicator moves the bytes.
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "memory.h"
#include "records.h"

namespace sim {

namespace py = pybind11;
using namespace c10d;
using at::Tensor;
using std::optional;
using WorkPtr = c10::intrusive_ptr<Work>;

// One launch: a collective, or a batch.
struct Flight {
  Ticket ticket;
  std::atomic<bool> is_aborted = false;
};

struct Operation {
  std::string name;
  Tensors inputs, outputs;
  int argument = 0;  // a root, a peer, or a kind of reduction
};

struct SimWork : Work {
  std::shared_ptr<Flight> flight = std::make_shared<Flight>();
  c10::Stream stream;
  Timeout blocking_timeout;
  Tensors kept;  // alive until a stream has been ordered after the work

  SimWork(c10::Stream stream, Timeout timeout) : stream(stream), blocking_timeout(timeout) {}

  // If nobody waits, NCCL's process group keeps the tensors until the work has ended.
  ~SimWork() override {
    for (auto& tensor : kept) record_stream(tensor.storage().data_ptr(), stream);
  }

  bool isCompleted() override {
    return host_poll(flight->ticket.clock, "Work.is_completed") || flight->is_aborted;
  }

  void synchronize() override {
    follow(current_stream(stream.device_index()), flight->ticket.clock);
    Tensors dropped;
    std::lock_guard lock(mutex_);
    dropped.swap(kept);
  }

  void blockCurrentStream() override { synchronize(); }
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (Timeout limit = timeout == kNoTimeout ? blocking_timeout : timeout) {
      bool ended = flight->is_aborted || host_wait(flight->ticket.clock, "Work.wait", limit);
      TORCH_CHECK_WITH(DistBackendError, ended, "NCCL operation timed out");
      TORCH_CHECK_WITH(DistBackendError, !flight->is_aborted, "NCCL communicator was aborted");
    }
    return true;
  }
};

// NCCL launches nothing, on any communicator, while the thread has a batch open.
static thread_local int open_batches = 0;

class SimBackend : public Backend {
 public:
  // With `blocking_timeout`, every `Work.wait` blocks the host, as TORCH_NCCL_BLOCKING_WAIT has it.
  SimBackend(int rank, int size, py::object communicator, optional<int64_t> blocking_timeout)
      : Backend(rank, size), communicator_(communicator.release()) {
    if (blocking_timeout) blocking_timeout_ = std::chrono::milliseconds(*blocking_timeout);
  }

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override {
    batch_.emplace();
    open_batches++;
  }

  WorkPtr endCoalescing() override {
    auto operations = std::exchange(batch_, {});
    TORCH_CHECK(operations, "No NCCL batch is open");
    open_batches--;
    return operations->empty() ? nullptr : run(*operations, is_batch_async_, true);
  }

  void abort() override {
    py::gil_scoped_acquire gil;
    communicator_.attr("abort")();
  }

  void shutdown() override {
    py::gil_scoped_acquire gil;
    communicator_.attr("shutdown")();
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    return post({{"all_reduce", tensors, tensors, options.reduceOp.op_}}, options.asyncOp);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& options) override {
    return post(pairs("all_reduce", tensors, tensors, options.reduceOp.op_), options.asyncOp);
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    int root = options.rootRank;
    Tensors none;
    return post({{"broadcast", root == rank_ ? tensors : none, root == rank_ ? none : tensors, root}},
                options.asyncOp);
  }

  WorkPtr _allgather_base(Tensor& whole, Tensor& own, const AllgatherOptions& options) override {
    return post({{"all_gather", {own}, {whole}}}, options.asyncOp);
  }

  WorkPtr allgather(std::vector<Tensors>& parts, Tensors& own,
                    const AllgatherOptions& options) override {
    return post({{"all_gather", own, parts[0]}}, options.asyncOp);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& wholes, Tensors& owns,
                                          const AllgatherOptions& options) override {
    return post(pairs("all_gather", owns, wholes, 0), options.asyncOp);
  }

  WorkPtr _reduce_scatter_base(Tensor& own, Tensor& whole,
                               const ReduceScatterOptions& options) override {
    return post({{"reduce_scatter", {whole}, {own}, options.reduceOp.op_}}, options.asyncOp);
  }

  WorkPtr reduce_scatter(Tensors& own, std::vector<Tensors>& parts,
                         const ReduceScatterOptions& options) override {
    return post({{"reduce_scatter", parts[0], own, options.reduceOp.op_}}, options.asyncOp);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& owns, Tensors& wholes,
                                          const ReduceScatterOptions& options) override {
    return post(pairs("reduce_scatter", wholes, owns, options.reduceOp.op_), options.asyncOp);
  }

  WorkPtr scatter(Tensors& own, std::vector<Tensors>& parts,
                  const ScatterOptions& options) override {
    return post({{"scatter", parts.empty() ? Tensors{} : parts[0], own, (int)options.rootRank}},
                options.asyncOp);
  }

  WorkPtr gather(std::vector<Tensors>& parts, Tensors& own, const GatherOptions& options) override {
    return post({{"gather", own, parts.empty() ? Tensors{} : parts[0], (int)options.rootRank}},
                options.asyncOp);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions& options) override {
    return post({{"all_to_all", inputs, outputs}}, options.asyncOp);
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const AllToAllOptions& options) override {
    return post({{"all_to_all", split(input, input_rows), split(output, output_rows)}},
                options.asyncOp);
  }

  WorkPtr send(Tensors& tensors, int peer, int /* NCCL has no tags */) override {
    return post({{"send", tensors, {}, peer}}, true);
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return post({{"recv", {}, tensors, peer}}, true);
  }

  WorkPtr barrier(const BarrierOptions&) override {
    Tensors token{at::zeros({1}, at::Device(SIM, stream_ ? stream_->device_index() : -1))};
    WorkPtr work = allreduce(token, {});
    work->wait();
    host_wait(clock_of(lane_of(*stream_)), "barrier");
    return work;
  }

 private:
  using Operations = std::vector<Operation>;

  py::handle communicator_;
  Timeout blocking_timeout_;
  optional<Operations> batch_;
  bool is_batch_async_ = true;
  optional<c10::Stream> stream_;
  uint64_t collectives_ = 0;

  static Operations pairs(const char* name, Tensors& inputs, Tensors& outputs, int argument) {
    Operations operations;
    for (size_t i = 0; i < inputs.size(); i++) {
      operations.push_back({name, {inputs[i]}, {outputs[i]}, argument});
    }
    return operations;
  }

  Tensors split(const Tensor& tensor, std::vector<int64_t> rows) const {
    TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
    if (rows.empty()) rows.assign(size_, tensor.size(0) / size_);
    TORCH_CHECK(rows.size() == (size_t)size_, "Number of tensor splits not equal to group size");
    return tensor.tensor_data().split_with_sizes(rows);
  }

  static Tensors host_views(const Tensors& tensors) {
    Tensors views;
    for (auto& tensor : tensors) views.push_back(host_view(tensor));
    return views;
  }

  WorkPtr post(const Operations& operations, bool is_async) {
    if (!batch_) return run(operations, is_async, false);
    {
      py::gil_scoped_acquire gil;
      communicator_.attr("check_usable")();
    }
    batch_->insert(batch_->end(), operations.begin(), operations.end());
    is_batch_async_ = is_async;
    return nullptr;
  }

  // Asynchronous work runs on the group's stream, after what the current one has been given. Other
  // work runs on the current stream, and has no `Work`.
  WorkPtr run(const Operations& operations, bool is_async, bool is_batch) {
    Tensors inputs, outputs;
    std::vector<std::tuple<std::string, Tensors, Tensors, int>> on_host;
    for (auto& each : operations) {
      inputs.insert(inputs.end(), each.inputs.begin(), each.inputs.end());
      outputs.insert(outputs.end(), each.outputs.begin(), each.outputs.end());
      on_host.emplace_back(each.name, host_views(each.inputs), host_views(each.outputs),
                           each.argument);
    }
    Tensors all = inputs;
    all.insert(all.end(), outputs.begin(), outputs.end());
    for (auto& tensor : all) {
      TORCH_CHECK_VALUE(tensor.is_privateuseone() && tensor.is_non_overlapping_and_dense(),
                        "Tensors must be on the device, and dense");
    }
    c10::DeviceIndex device = all[0].device().index();
    c10::Stream current = current_stream(device);
    const std::string& name = operations[0].name;
    bool is_pairwise = name == "send" || name == "recv";

    if (open_batches) {
      report("held back: " + name + " never runs, since its thread has left a batch open");
      return c10::make_intrusive<SimWork>(current, blocking_timeout_);
    }

    py::gil_scoped_acquire gil;
    py::object prepared = communicator_.attr("prepare")(on_host, device, is_batch);
    if (!stream_) stream_ = new_stream(device);
    auto work = c10::make_intrusive<SimWork>(is_async ? *stream_ : current, blocking_timeout_);
    if (is_pairwise) {
      for (auto& tensor : all) record_stream(tensor.storage().data_ptr(), work->stream);
    } else {
      ++collectives_;
      if (is_async) work->kept = all;
    }
    follow(work->stream, clock_of(lane_of(current)));
    work->flight->ticket = launch(work->stream);
    note_accesses(work->flight->ticket, name, inputs, outputs);
    communicator_.attr("launch")(prepared, work->flight);
    return is_async ? work : nullptr;
  }
};

static void bind_backend(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Flight, std::shared_ptr<Flight>>(module, "Flight")
      .def("await_turn", [](Flight& flight) { await_turn(flight.ticket); }, WithoutGil())
      .def(
          "finish",
          [](Flight& flight, bool is_aborted) {
            flight.is_aborted = is_aborted;
            finish(flight.ticket);
          },
          WithoutGil());
  py::class_<SimBackend, Backend, c10::intrusive_ptr<SimBackend>>(module, "Backend")
      .def(py::init<int, int, py::object, optional<int64_t>>());
}

}  // namespace sim
