// Runs an operator on sharded tensors by the recipe that its rule left (sharded/recipes.py).
#pragma once

#include <Python.h>

namespace seqweave {

// replay(names, without_recipe, func, types, args, kwargs), as a METH_FASTCALL function.
PyObject* replay(PyObject* module, PyObject* const* given, Py_ssize_t count);

}  // namespace seqweave
