#include "base/bindings.h"

#include <optional>

#include "base/pages.h"
#include "walk/stages.h"

namespace dt {
namespace {

template <class Parse>
auto parse_each(py::handle items, Parse parse) {
  std::vector<decltype(parse(items))> parsed;
  for (const py::handle item : items) parsed.push_back(parse(item));
  return parsed;
}

int64_t integer(py::handle number) { return number.cast<int64_t>(); }
int small_integer(py::handle number) { return number.cast<int>(); }

Loops parse_loops(py::handle loops) {
  return parse_each(loops, [](py::handle loop) {
    return Loop{integer(loop.attr("count")), parse_each(loop.attr("strides"), integer)};
  });
}

// The arguments are the named tuples of backends/cpu/walk/stages.py and tiling.py.
Stage parse_stage(py::handle stage, int isa, py::handle chain, const Ahead& by_place) {
  const auto name = stage.attr("kernel").cast<std::string>();
  const Loops columns = parse_loops(stage.attr("columns")), rows = parse_loops(stage.attr("rows"));
  const auto numbers = parse_each(stage.attr("numbers"), small_integer);
  const auto ports = parse_each(stage.attr("ports"), small_integer);
  Ahead ahead;
  for (const int port : ports) ahead.push_back(by_place.at(port));
  Kernel kernel;
  if (name == "compute") {
    std::vector<Type> types;
    for (const int code : numbers) types.push_back(Type(code));
    kernel = compute_kernel(chain.cast<std::shared_ptr<Chain>>(), types, columns.at(0), rows.at(0), ahead);
  } else if (name == "transpose") {
    kernel = transpose_kernel(isa, numbers.at(0), columns, rows, ahead);
  } else if (name == "sum") {
    kernel = sum_kernel(isa, numbers.at(0), columns, rows.at(0));
  } else if (name == "copy") {
    kernel = copy_kernel(isa, numbers.at(0), columns.at(0), rows.at(0), ahead);
  } else {
    kernel = nibble_kernel(isa, name == "pack", columns.at(0), rows.at(0));
  }
  return {kernel, ports, parse_loops(stage.attr("repeats")), stage.attr("gathers").cast<bool>()};
}

// A Walk that is called with tensors, which saves a small call a Python frame.
class Runner {
 public:
  Runner(int isa, py::handle chain, py::handle tilings, int64_t scratch_bytes, int64_t useful_threads, bool brief,
         int64_t filled_bytes, py::object count_threads)
      : walk_(parse_each(tilings, [&](py::handle tiling) { return parse_tiling(tiling, isa, chain); }), scratch_bytes,
              useful_threads),
        brief_(brief),
        filled_bytes_(filled_bytes),
        count_threads_(count_threads) {}

  void run(const py::args& tensors) const {
    if (static_cast<int>(tensors.size()) < walk_.tensor_count()) throw py::value_error("a tensor is missing");
    char* pointers[kMaxPorts];
    for (int i = 0; i < walk_.tensor_count(); ++i) {
      PyObject* tensor = PyTuple_GET_ITEM(tensors.ptr(), i);
      const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor, data_ptr_.ptr()));
      if (!address) throw py::error_already_set();
      pointers[i] = static_cast<char*>(PyLong_AsVoidPtr(address.ptr()));
      if (!pointers[i]) throw py::value_error("a tensor has no data");
    }
    const int threads = walk_.is_parallel() ? count_threads_().cast<int>() : 1;
    std::optional<py::gil_scoped_release> released;
    if (!brief_) released.emplace();
    if (filled_bytes_) prefer_huge_pages(pointers[0], filled_bytes_);
    walk_.run(pointers, threads);
  }

 private:
  static Tiling parse_tiling(py::handle tiling, int isa, py::handle chain) {
    const auto place = [](py::handle at) {
      return Place{small_integer(at.attr("tensor")), integer(at.attr("offset"))};
    };
    const Ahead ahead = parse_each(tiling.attr("places"), [](py::handle at) { return integer(at.attr("ahead")); });
    return {parse_each(tiling.attr("places"), place), parse_loops(tiling.attr("loops")),
            parse_each(tiling.attr("stages"), [&](py::handle stage) { return parse_stage(stage, isa, chain, ahead); })};
  }

  Walk walk_;
  bool brief_;            // Over too soon to be worth releasing the GIL.
  int64_t filled_bytes_;  // Of the first tensor, if it is written without gaps.
  py::object count_threads_;
  py::object data_ptr_ = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("data_ptr"));
};

const Bindings kBindings([](py::module_& module) {
  py::class_<Runner>(module, "Walk")
      .def(py::init<int, py::handle, py::handle, int64_t, int64_t, bool, int64_t, py::object>())
      .def("run", &Runner::run);
});

}  // namespace
}  // namespace dt
