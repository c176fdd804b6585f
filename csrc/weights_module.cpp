// The Python face of weights and matrices.
#include "bindings.h"
#include "matrix.h"

using namespace nb::literals;

namespace baton {
namespace {

// numpy exports no bfloat16, so float weights arrive as their bytes.
FloatWeights float_weights(Format format, const Array<const uint8_t, 2>& bytes) {
  require(is_float(format), "weights must be floats");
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
      .value("bfloat16", Format::kBfloat16)
      .value("int8", Format::kInt8)
      .value("int8_zeros", Format::kInt8Zeros)
      .value("int4", Format::kInt4)
      .value("Q4_0", Format::kQ4_0)
      .value("Q5_0", Format::kQ5_0)
      .value("Q8_0", Format::kQ8_0)
      .value("IQ4_NL", Format::kIq4Nl)
      .value("MXFP4", Format::kMxfp4)
      .value("Q4_K", Format::kQ4K)
      .value("Q5_K", Format::kQ5K)
      .value("Q6_K", Format::kQ6K)
      .value("Q6_K_fine", Format::kQ6KFine)
      .value("IQ4_XS", Format::kIq4Xs);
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
  nb::class_<Panels>(m, "Panels")
      .def("__init__",
           [](Panels* self, Machine& machine, Format format, int rows, int columns, std::vector<int32_t> order,
              const Array<const uint8_t, 1>& bytes) {
             // The array keeps its owner alive, and takes the GIL to let go of it.
             const std::shared_ptr<char> data(std::make_shared<Array<const uint8_t, 1>>(bytes),
                                              const_cast<char*>(reinterpret_cast<const char*>(bytes.data())));
             new (self) Panels(machine, format, rows, columns, std::move(order), data, bytes.size());
           })
      .def_ro("format", &Panels::format)
      .def_ro("rows", &Panels::rows)
      .def_ro("columns", &Panels::columns)
      .def_ro("order", &Panels::order)
      .def_prop_ro(
          "data",
          [](const Panels& self) {
            return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(reinterpret_cast<const uint8_t*>(self.data.get()),
                                                                      {self.bytes()});
          },
          nb::rv_policy::reference_internal);
  m.def(
      "pack_blocks",
      [](Machine& machine, Format format, const Array<const uint8_t, 2>& bytes, int columns, bool precise) {
        require_shape(bytes, bytes.shape(0), stored_row_bytes(format, columns), "a row has the wrong number of bytes");
        return Panels(machine, BlockWeights{format, bytes.data(), int(bytes.shape(0)), columns, precise});
      },
      Unlocked());
  m.def(
      "pack_floats",
      [](Machine& machine, Format format, const Array<const uint8_t, 2>& bytes) {
        return Panels(machine, float_weights(format, bytes));
      },
      Unlocked());
  m.def(
      "pack_quantized",
      [](Machine& machine, int bits, const Array<const uint8_t, 2>& values, const Array<const Half, 2>& scales,
         const Array<const Half, 2>& zeros, const Array<const int32_t, 1>& group_of, bool precise) {
        const size_t rows = values.shape(0), columns = group_of.size(), groups = scales.shape(1);
        require_shape(values, rows, columns, "each column must have a group");
        require_shape(scales, rows, groups, "scales must be [rows, groups]");
        require_shape(zeros, rows, groups, "zeros must be [rows, groups]");
        return Panels(machine, QuantizedWeights{bits, values.data(), scales.data(), zeros.data(), group_of.data(),
                                                int(rows), int(columns), int(groups), precise});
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
      .def("move_to", &Matrix::move_to)
      .def(
          "multiply",
          [](const Matrix& self, Machine& machine, const Array<const float, 2>& x, const Array<float, 2>& out) {
            require_shape(x, x.shape(0), self.columns(), "x must be [tokens, columns]");
            require_shape(out, x.shape(0), self.rows(), "out must be [tokens, rows]");
            self.multiply(machine, x.data(), x.shape(0), nullptr, out.data());
          },
          "machine"_a, "x"_a, "out"_a.noconvert(), Unlocked())
      .def("tasks", &Matrix::tasks)
      .def_prop_ro("bytes", &Matrix::bytes);
}

}  // namespace baton
