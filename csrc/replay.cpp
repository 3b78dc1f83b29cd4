#include "replay.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string>

namespace seqweave {
namespace {

namespace py = pybind11;
using Objects = c10::SmallVector<py::object, 12>;

// The order of the tuples that Python hands over.
enum Name { SHARDED, WHOLE_VIEW, KEYS, PLAIN_METHODS, LINKED, AS_ALIAS, DENSE };
enum Kind { NEW, VIEW, DETACHED, OPERAND, PLAIN };
enum FormField { SHAPE, STRIDES, OFFSET, CUT, RANKS };

PyObject* item(py::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
Py_ssize_t length(py::handle tuple) { return PyTuple_GET_SIZE(tuple.ptr()); }
py::object borrowed(PyObject* x) { return py::reinterpret_borrow<py::object>(x); }

py::object checked(PyObject* x) {
  if (x == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(x);
}

struct Attribute {
  explicit Attribute(const char* text) : name(PyUnicode_InternFromString(text)) {}
  py::object of(py::handle x) const { return checked(PyObject_GetAttr(x.ptr(), name)); }
  void set(py::handle x, py::handle value) const {
    if (PyObject_SetAttr(x.ptr(), name, value.ptr()) != 0) throw py::error_already_set();
  }
  PyObject* name;
};

struct Attributes {
  Attribute rows{"rows"}, form{"form"}, link{"link"}, doubt{"doubt"}, origin{"origin"};
  Attribute recipes{"recipes"};
};

const Attributes& attributes() {
  static const Attributes names;
  return names;
}

c10::SmallVector<int64_t, 6> integers(py::handle tuple) {
  c10::SmallVector<int64_t, 6> values;
  for (Py_ssize_t i = 0; i < length(tuple); ++i) values.push_back(PyLong_AsLongLong(item(tuple, i)));
  return values;
}

// All that a rule's choices may follow from, as bytes. Its methods say whether they could tell.
class Key {
 public:
  explicit Key(py::handle names) : names_(names) { bytes.reserve(384); }

  bool add_call(PyObject* func, PyObject* args, PyObject* kwargs) {
    add(func);
    add(c10::GradMode::is_enabled());
    for (auto device : {at::kCPU, at::kCUDA}) {
      add(at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device)
                                                    : at::ScalarType::Undefined);
    }
    if (!add_value(args)) return false;
    PyObject *name, *value;
    for (Py_ssize_t place = 0; kwargs != Py_None && PyDict_Next(kwargs, &place, &name, &value);) {
      if (!add_value(name) || !add_value(value)) return false;
    }
    return bool(ranks);
  }

  std::string bytes;
  Objects operands, values;  // as given, and as plain tensors
  py::object ranks;

 private:
  template <typename T>
  void add(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  bool add_value(PyObject* x) {
    add(Py_TYPE(x));
    if (THPVariable_CheckExact(x)) return add_plain(x);
    if (is(x, SHARDED) || is(x, WHOLE_VIEW)) return add_proxy(x);
    if (PyLong_CheckExact(x)) {
      int overflow = 0;
      add(PyLong_AsLongLongAndOverflow(x, &overflow));
      return overflow == 0;
    }
    if (PyTuple_Check(x) || PyList_CheckExact(x)) {
      add(PySequence_Fast_GET_SIZE(x));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(x); ++i) {
        if (!add_value(PySequence_Fast_GET_ITEM(x, i))) return false;
      }
    } else if (PyFloat_CheckExact(x)) {
      add(PyFloat_AS_DOUBLE(x));
    } else if (PySlice_Check(x)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(x);
      return add_value(slice->start) && add_value(slice->stop) && add_value(slice->step);
    } else if (PyUnicode_CheckExact(x)) {
      const auto text = py::handle(x).cast<std::string_view>();
      add(text.size());
      bytes.append(text);
    } else if (THPDevice_Check(x)) {
      add(reinterpret_cast<THPDevice*>(x)->device);
    } else {  // These live as long as the process.
      add(x);
      return x == Py_None || x == Py_Ellipsis || PyBool_Check(x) || THPDtype_Check(x) ||
             THPMemoryFormat_Check(x);
    }
    return true;
  }

  bool add_plain(PyObject* x) {
    const at::Tensor& tensor = THPVariable_Unpack(x);
    // A rule may read such a tensor as a number.
    if (tensor.numel() == 1 && at::isIntegralType(tensor.scalar_type(), true)) return false;
    return add_tensor(borrowed(x), borrowed(x));
  }

  bool add_proxy(PyObject* x) {
    const Attributes& get = attributes();
    if (!get.doubt.of(x).is_none() || !get.origin.of(x).is_none()) return false;
    py::object rows = get.rows.of(x), form = get.form.of(x);
    if (!THPVariable_CheckExact(rows.ptr())) return false;
    // Otherwise the rows' history is not the proxy's, which `local` must mend.
    const at::Tensor& proxy = THPVariable_Unpack(x);
    if (proxy.requires_grad() && c10::GradMode::is_enabled()) {
      if (!proxy.grad_fn()) return false;
      if (!checked(torch::autograd::functionToPyObject(proxy.grad_fn())).is(get.link.of(x))) {
        return false;
      }
    } else if (c10::GradMode::is_enabled() && THPVariable_Unpack(rows.ptr()).requires_grad()) {
      return false;
    }
    add(form.ptr());
    if (!ranks) ranks = borrowed(item(form, RANKS));
    return add_tensor(borrowed(x), std::move(rows));
  }

  bool add_tensor(py::object operand, py::object value) {
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    if (tensor.layout() != at::kStrided || tensor.is_nested()) return false;
    if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return false;
    add(tensor.scalar_type());
    add(tensor.device());
    add(tensor.requires_grad());
    add(tensor.dim());
    for (int64_t size : tensor.sizes()) add(size);
    for (int64_t stride : tensor.strides()) add(stride);
    size_t first = 0;  // An operand that is given twice has one place in a recipe.
    while (first < values.size() && !values[first].is(value)) ++first;
    add(first);
    operands.push_back(std::move(operand));
    values.push_back(std::move(value));
    return true;
  }

  bool is(PyObject* x, Name kind) const {
    return reinterpret_cast<PyObject*>(Py_TYPE(x)) == item(names_, kind);
  }

  py::handle names_;
};

// Something other than plain autograd must see each operator.
bool is_watched() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
         keys.excluded_.has(c10::DispatchKey::ADInplaceOrView) ||
         keys.included_.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

void run_step(py::handle step, Objects& values) {
  const py::handle constants = item(step, 1), keywords = item(step, 2), places = item(step, 3);
  const auto value = [&](PyObject* place) { return values[PyLong_AsSsize_t(place)]; };
  Objects lists;
  c10::SmallVector<PyObject*, 12> arguments;
  for (Py_ssize_t i = 0; i < length(places); ++i) {
    PyObject* place = item(places, i);
    if (PyTuple_Check(place)) {
      py::list tensors;
      for (Py_ssize_t j = 0; j < length(place); ++j) tensors.append(value(item(place, j)));
      arguments.push_back(lists.emplace_back(std::move(tensors)).ptr());
    } else {
      arguments.push_back(place == Py_None ? item(constants, i) : value(place).ptr());
    }
  }
  const size_t positional = arguments.size() - (keywords.is_none() ? 0 : length(keywords));
  py::object result = checked(PyObject_Vectorcall(item(step, 0), arguments.data(), positional,
                                                  keywords.is_none() ? nullptr : keywords.ptr()));
  if (!PyTuple_Check(result.ptr())) return values.push_back(std::move(result));
  for (Py_ssize_t i = 0; i < length(result); ++i) values.push_back(borrowed(item(result, i)));
}

// As `wrapped` in sharded/proxy.py.
py::object wrapped(py::handle names, py::handle rows, py::handle form) {
  const at::Tensor& stored = THPVariable_Unpack(rows.ptr());
  const auto sizes = integers(item(form, SHAPE)), strides = integers(item(form, STRIDES));
  const int64_t offset = PyLong_AsLongLong(item(form, OFFSET));
  c10::Storage nothing(
      c10::Storage::use_byte_size_t(),
      at::detail::computeStorageNbytes(sizes, strides, stored.element_size(), offset),
      at::DataPtr(nullptr, stored.device()), c10::GetAllocator(c10::kMeta), true);
  nothing.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
  static const auto own_keys = py::handle(item(names, KEYS)).cast<c10::DispatchKeySet>();
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(nothing), own_keys.add(stored.options().computeDispatchKey()), stored.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  PyObject* kind = item(names, item(form, CUT) == Py_None ? WHOLE_VIEW : SHARDED);
  py::object x = checked(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(kind)));
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
  attributes().rows.set(x, rows);
  attributes().form.set(x, form);
  return x;
}

template <typename... Arguments>
py::object call(PyObject* function, Arguments... arguments) {
  PyObject* given[] = {py::handle(arguments).ptr()...};
  return checked(PyObject_Vectorcall(function, given, sizeof...(arguments), nullptr));
}

py::object result_of(py::handle names, py::handle result, const Key& key) {
  const long kind = PyLong_AsLong(item(result, 0)), place = PyLong_AsLong(item(result, 1));
  if (kind == OPERAND) return key.operands[place];
  const py::handle rows = key.values[place], form = item(result, 2);
  if (kind == PLAIN) return key.values[place];
  const at::Tensor& stored = THPVariable_Unpack(rows.ptr());
  // A kernel's settings may change the order in which it lays its result out.
  if (kind == NEW && stored.strides() != at::IntArrayRef(integers(item(result, 3)))) {
    return call(item(names, DENSE), rows, item(form, CUT));
  }
  py::object x = wrapped(names, rows, form);
  if (stored.requires_grad()) call(item(names, LINKED), x);
  if (kind != NEW) call(item(names, AS_ALIAS), x, key.operands[0], kind == VIEW ? Py_True : Py_False);
  return x;
}

py::object without_subclasses(PyObject* func, PyObject* args, PyObject* kwargs) {
  using State = at::impl::PythonTorchFunctionTLS;
  const auto before = State::get_disabled_state();
  State::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  PyObject* result = PyObject_Call(func, args, kwargs == Py_None ? nullptr : kwargs);
  State::set_disabled_state(before);
  return checked(result);
}

py::object run(py::handle names, PyObject* without_recipe, PyObject* func, PyObject* types,
               PyObject* args, PyObject* kwargs) {
  // Torch makes an attribute's accessor anew each time, so its address says nothing.
  const bool is_lasting = PyCFunction_Check(func) || PyFunction_Check(func) ||
                          Py_IS_TYPE(func, &PyMethodDescr_Type) ||
                          Py_IS_TYPE(func, &PyWrapperDescr_Type);
  if (is_lasting && PyTuple_Check(args) && PySet_Contains(item(names, PLAIN_METHODS), func) == 1) {
    return without_subclasses(func, args, kwargs);
  }
  Key key(names);
  if (!is_lasting || is_watched() || !key.add_call(func, args, kwargs)) {
    return call(without_recipe, func, types, args, kwargs);
  }
  const py::bytes bytes(key.bytes);
  PyObject* found = PyDict_GetItem(attributes().recipes.of(key.ranks).ptr(), bytes.ptr());
  if (found == nullptr) {
    py::list operands;
    for (const py::object& x : key.operands) operands.append(x);
    return call(without_recipe, func, types, args, kwargs, py::make_tuple(bytes, operands));
  }
  const py::object recipe = borrowed(found);
  const py::handle steps = item(recipe, 0), results = item(recipe, 1);
  for (Py_ssize_t i = 0; i < length(steps); ++i) run_step(item(steps, i), key.values);
  if (item(recipe, 2) != Py_True) return result_of(names, item(results, 0), key);
  py::tuple all(length(results));
  for (Py_ssize_t i = 0; i < length(results); ++i) all[i] = result_of(names, item(results, i), key);
  return all;
}

}  // namespace

PyObject* replay(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 6, "replay takes 6 arguments");
  return run(given[0], given[1], given[2], given[3], given[4], given[5]).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace seqweave
