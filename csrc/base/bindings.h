// How an area of csrc adds its classes and functions to the module. In its bindings.cpp:
//
//   const Bindings kBindings([](py::module_& module) { module.def(...); });
//
// Bound classes need names of their own, even in unnamed namespaces: under clang, pybind11 tells types apart by name.
#pragma once

#include <pybind11/pybind11.h>

namespace dt {

namespace py = pybind11;

struct Bindings {
  using Add = void (*)(py::module_&);
  explicit Bindings(Add add);
};

}  // namespace dt
