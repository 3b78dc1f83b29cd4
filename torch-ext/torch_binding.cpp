#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "collectives.h"
#include "pieces.h"
#include "replay.h"
#include "stamp.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, module) {
  using seqweave::Handle;
  const py::call_guard<py::gil_scoped_release> without_gil;

  // Too short to be worth releasing the GIL for.
  py::class_<seqweave::Pieces>(module, "Pieces", py::module_local())
      .def(py::init<std::vector<seqweave::Pieces::Piece>, int64_t, at::ScalarType>())
      .def("pack", &seqweave::Pieces::pack)
      .def("unpack", &seqweave::Pieces::unpack);
  module.def("inverse_rms", &seqweave::inverse_rms);
  module.def("transform_backward", &seqweave::transform_backward);
  module.def("stamp", &seqweave::stamp);
  module.def("borrowed_view", &seqweave::borrowed_view);

  // Dropping a handle can wait, too.
  py::class_<Handle>(module, "Handle", py::module_local(),
                     py::release_gil_before_calling_cpp_dtor())
      .def("wait", &Handle::wait, without_gil)
      .def("is_completed", &Handle::is_completed, without_gil);

  module.def("all_to_all", &seqweave::all_to_all, "group"_a, "recv"_a, "send"_a, "recv_counts"_a,
             "send_counts"_a, without_gil);
  module.def("all_gather", &seqweave::all_gather, "group"_a, "recv"_a, "send"_a, without_gil);
  module.def("reduce_scatter", &seqweave::reduce_scatter, "group"_a, "recv"_a, "send"_a,
             "direct"_a = false, without_gil);
  module.def("all_reduce", &seqweave::all_reduce, "group"_a, "buffer"_a, "op"_a, without_gil);
  module.def("broadcast", &seqweave::broadcast, "group"_a, "buffer"_a, "src"_a, without_gil);

  // It runs for each operator of a model, where pybind11's own dispatch would show.
  static PyMethodDef direct[] = {
      {"replay", _PyCFunction_CAST(seqweave::replay), METH_FASTCALL, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), direct) != 0) throw py::error_already_set();
}
