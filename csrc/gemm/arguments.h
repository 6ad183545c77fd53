// What the bindings of grouped_gemm and moe share. Layouts are the named tuples of backends/cpu/operands.py.
#pragma once

#include <pybind11/stl.h>

#include "base/bindings.h"
#include "gemm/grouped.h"

// record.name. Interning the name once makes this several times faster than attr("name").
#define DT_FIELD(record, name)                                        \
  ::dt::field_of(record, [] {                                         \
    static PyObject* const kName = PyUnicode_InternFromString(#name); \
    return kName;                                                     \
  }())

namespace dt {

inline py::object field_of(py::handle record, PyObject* name) { return py::getattr(record, name); }

inline Array parse_array(py::handle layout) {
  if (layout.is_none()) return {};
  const auto [type, group_stride, line_stride, step, line_block, block] =
      layout.cast<std::tuple<int, int64_t, int64_t, int64_t, int64_t, int64_t>>();
  return {kUnbound, Type(type), group_stride, line_stride, step, line_block, block};
}

inline Operand parse_operand(py::handle layout) {
  Operand operand{parse_array(layout.attr("values")), parse_array(layout.attr("scales")),
                  parse_array(layout.attr("zero_points")), layout.attr("along_k").cast<bool>()};
  operand.second_scales = parse_array(layout.attr("second_scales"));
  operand.float_offsets = parse_array(layout.attr("float_offsets"));
  operand.offset_scales = parse_array(layout.attr("offset_scales"));
  operand.permutation = parse_array(layout.attr("permutation"));
  return operand;
}

inline Quantization parse_quantization(py::handle layout) {
  if (layout.is_none()) return {};
  const auto [type, block] = layout.cast<std::pair<int, int64_t>>();
  return {Type(type), block};
}

// What add(report) adds, as the fields of operands.py's KernelUse.
template <class Add>
py::list report_of(const Multiplier& multiplier, Add add) {
  Report report(multiplier.chooser());
  add(report);
  py::list uses;
  for (const KernelUse& use : report.uses())
    uses.append(py::make_tuple(use.product, use.kernel.first, use.kernel.second, use.fewest_rows, use.most_rows));
  return uses;
}

// A tensor's data, or null for None.
inline void* address_of(py::handle tensor) {
  static PyObject* const kMethod = PyUnicode_InternFromString("data_ptr");
  if (tensor.is_none()) return nullptr;
  const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), kMethod));
  if (!address) throw py::error_already_set();
  void* data = PyLong_AsVoidPtr(address.ptr());
  if (!data && tensor.attr("numel")().cast<int64_t>()) throw py::value_error("a tensor has no data");
  return data;
}

// Gives an operand the tensors of a Stored.
inline void bind(Operand& operand, py::handle stored) {
  operand.values.data = address_of(DT_FIELD(stored, data));
  operand.scales.data = address_of(DT_FIELD(stored, scales));
  operand.zero_points.data = address_of(DT_FIELD(stored, zero_points));
  if (operand.second_scales.data) operand.second_scales.data = address_of(DT_FIELD(stored, second_scales));
  if (operand.float_offsets.data) operand.float_offsets.data = address_of(DT_FIELD(stored, float_offsets));
  if (operand.offset_scales.data) operand.offset_scales.data = address_of(DT_FIELD(stored, offset_scales));
  if (operand.permutation.data) operand.permutation.data = address_of(DT_FIELD(stored, permutation));
}

// What a native call needs of Python: the number of threads, and the exception for a bad index.
class Host {
 public:
  explicit Host(py::handle host) : count_threads_(host.attr("count_threads")), bad_index_(host.attr("bad_index")) {}

  // body(threads), without the GIL.
  template <class Body>
  void run(const Body& body) const {
    const int threads = count_threads_().cast<int>();
    try {
      const py::gil_scoped_release released;
      body(threads);
    } catch (const BadIndex& bad) {
      const py::object error = bad_index_(bad.position, bad.value);
      PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
      throw py::error_already_set();
    }
  }

 private:
  py::object count_threads_, bad_index_;
};

}  // namespace dt
