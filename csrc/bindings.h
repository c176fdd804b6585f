// What the files that bind the core to Python share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "machine.h"

namespace nb = nanobind;

namespace baton {

template <class T, int kAxes>
using Array = nb::ndarray<T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Floats = std::optional<Array<const float, 1>>;

inline std::vector<float> copy_of(const Floats& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

template <class A>
void require_shape(const A& array, size_t rows, size_t columns, const char* otherwise) {
  require(array.shape(0) == rows && array.shape(1) == columns && rows <= INT_MAX && columns <= 1 << 24, otherwise);
}

void bind_weights(nb::module_&);

}  // namespace baton
