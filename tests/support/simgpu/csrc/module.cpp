// The Python module `_sim`. All the sources are one unit, so PyTorch's headers are parsed once.
#include "backend.cpp"
#include "device.cpp"
#include "kernels.cpp"
#include "memory.cpp"
#include "records.cpp"
#include "streams.cpp"

PYBIND11_MODULE(_sim, module) {
  sim::bind_backend(module);
  module.attr("DEVICES") = sim::DEVICES;
  module.def("default_generator", sim::default_generator);
  module.def("has_allocated", sim::has_allocated);
  module.def("limit_queue", sim::limit_queue);
  module.def("hold_reports", sim::hold_reports);
  module.def("release_reports", sim::release_reports);
  module.def("report", sim::report);
  module.def("take_counts", sim::take_counts);
}
