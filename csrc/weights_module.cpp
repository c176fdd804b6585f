// The Python face of weights and matrices.
#include "bindings.h"
#include "matrix.h"

using namespace nb::literals;

namespace baton {
namespace {

// numpy exports no bfloat16, so float weights arrive as their bytes.
FloatWeights float_weights(Format format, const Array<const uint8_t, 2>& bytes) {
  const size_t size = format == Format::kFloat32 ? 4 : 2, columns = bytes.shape(1) / size;
  require_shape(bytes, bytes.shape(0), columns * size, "a row of weights is not a whole number of floats");
  require(reinterpret_cast<uintptr_t>(bytes.data()) % size == 0, "weights are not aligned");
  return {format, bytes.data(), int(bytes.shape(0)), int(columns)};
}

}  // namespace

void bind_weights(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16);
  m.def(
      "quantize",
      [](Machine& machine, Format format, const Array<const uint8_t, 2>& bytes, int bits,
         const Array<uint8_t, 2>& values, const Array<Half, 2>& scales, const Array<Half, 2>& zeros) {
        const FloatWeights weights = float_weights(format, bytes);
        const int groups = (weights.columns + kGroup - 1) / kGroup;
        require_shape(values, weights.rows, weights.columns, "values must have the weights' shape");
        require_shape(scales, weights.rows, groups, "scales must be [rows, groups]");
        require_shape(zeros, weights.rows, groups, "zeros must be [rows, groups]");
        quantize(machine, weights, bits, values.data(), scales.data(), zeros.data());
      },
      Unlocked());
  nb::class_<Panels>(m, "Panels");
  m.def(
      "pack_floats",
      [](Machine& machine, Format format, const Array<const uint8_t, 2>& bytes) {
        return Panels(machine, float_weights(format, bytes));
      },
      Unlocked());
  m.def(
      "pack_quantized",
      [](Machine& machine, int bits, const Array<const uint8_t, 2>& values, const Array<const Half, 2>& scales,
         const Array<const Half, 2>& zeros, const Array<const int32_t, 1>& group_of) {
        const size_t rows = values.shape(0), columns = group_of.size(), groups = scales.shape(1);
        require_shape(values, rows, columns, "each column must have a group");
        require_shape(scales, rows, groups, "scales must be [rows, groups]");
        require_shape(zeros, rows, groups, "zeros must be [rows, groups]");
        return Panels(machine, QuantizedWeights{bits, values.data(), scales.data(), zeros.data(), group_of.data(),
                                                int(rows), int(columns), int(groups)});
      },
      Unlocked());
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, std::vector<Panels> parts, Floats bias) {
            new (self) Matrix(std::move(parts), copy_of(bias));
          },
          "parts"_a, "bias"_a.none())
      .def_prop_ro("rows", &Matrix::rows)
      .def_prop_ro("columns", &Matrix::columns)
      .def_prop_ro("bytes", &Matrix::bytes);
}

}  // namespace baton
