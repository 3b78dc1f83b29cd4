#include "stamp.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace seqweave {
namespace {

namespace py = pybind11;

struct Hash {
  void add(uint64_t word) { value = std::rotl((value ^ word) * 0x9E3779B97F4A7C15, 31); }
  void add_address(const void* address) { add(reinterpret_cast<uintptr_t>(address)); }
  uint64_t value = 1;
};

struct Stamp {
  // `depth` counts the levels of containers that may still be opened.
  void add(PyObject* x, int depth) {
    state.add_address(Py_TYPE(x));
    if (PyDict_Check(x) && depth > 0) {
      state.add(PyDict_GET_SIZE(x));
      PyObject *key, *item;
      // The time goes to cache misses, which this lets overlap.
      for (Py_ssize_t place = 0; PyDict_GET_SIZE(x) && PyDict_Next(x, &place, &key, &item);) {
        __builtin_prefetch(item);
      }
      for (Py_ssize_t place = 0; PyDict_GET_SIZE(x) && PyDict_Next(x, &place, &key, &item);) {
        add(key, 0);
        add(item, depth - 1);
      }
    } else if ((PyList_Check(x) || PyTuple_Check(x)) && depth > 0) {
      state.add(PySequence_Fast_GET_SIZE(x));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(x); ++i) {
        add(PySequence_Fast_GET_ITEM(x, i), depth - 1);
      }
    } else if (PyUnicode_CheckExact(x) || PyLong_CheckExact(x)) {
      state.add(Py_TYPE(x)->tp_hash(x));
    } else if (PyFloat_Check(x)) {
      state.add(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(x)));
    } else {
      state.add_address(x);
      if (PyType_IsSubtype(Py_TYPE(x), tensor_class)) add_tensor(x);
    }
  }

  void add_tensor(PyObject* x) {
    const at::Tensor& tensor = THPVariable_Unpack(x);
    if (PyObject* hooks = reinterpret_cast<THPVariable*>(x)->backward_hooks) add(hooks, 1);
    state.add(tensor.requires_grad());
    state.add(tensor.key_set().raw_repr());
    if (!THPVariable_CheckExact(x) || !tensor.has_storage() || tensor.is_nested()) return;
    // Its address as it stands: asking for the data would copy a lazy clone.
    state.add_address(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
    state.add(tensor.storage().sym_nbytes().expect_int());
    state.add(tensor.storage_offset());
    state.add(static_cast<uint64_t>(tensor.scalar_type()));
    for (int64_t size : tensor.sizes()) state.add(size);
    for (int64_t stride : tensor.strides()) state.add(stride);
    if (!tensor.is_inference()) writes.add(tensor._version());
  }

  PyTypeObject* const tensor_class = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  Hash state, writes;
};

}  // namespace

std::pair<uint64_t, uint64_t> stamp(const py::list& holders) {
  Stamp made;
  for (py::handle holder : holders) {
    const auto table = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(holder.ptr(), {}));
    if (!table) throw py::error_already_set();
    made.state.add_address(Py_TYPE(holder.ptr()));
    made.add(table.ptr(), 2);
  }
  return {made.state.value, made.writes.value};
}

at::Tensor borrowed_view(const at::Tensor& x) {
  return at::for_blob(const_cast<void*>(x.const_data_ptr()), x.sizes())
      .strides(x.strides())
      .options(x.options())
      .target_device(x.device())
      .make_tensor();
}

}  // namespace seqweave
