// Each matrix kernel, in every format, must give the portable path's bits on the instruction sets that the
// arguments name, however its tokens are cut. Needs no Python, so it runs under sanitizers and emulators.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "bits.h"
#include "half.h"
#include "matrix.h"

using namespace baton;

namespace {

constexpr int kRows = 37, kTokens = 21;

std::vector<float> noise(size_t count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = random() / 0x1p31f - 1;
  return values;
}

// Rows 0 to 4 hold the extremes, where a narrow sum would overflow. No float in the bytes is NaN or huge.
Panels random_panels(Machine& machine, Format format) {
  const int columns = header_bytes(format) ? 512 : format >= Format::kQ4_0 ? 352 : 331;
  const int groups = (columns + kGroup - 1) / kGroup;
  const size_t panel = panel_bytes(format, groups), size = (kRows + kLanes - 1) / kLanes * panel;
  const std::shared_ptr<char> data(static_cast<char*>(std::aligned_alloc(64, (size + 63) / 64 * 64)), std::free);
  const Panels panels(machine, format, kRows, columns, {}, data, size);
  std::mt19937 random(static_cast<int>(format));
  for (size_t at = 0; at < size; at++) data.get()[at] = random() & 0xbf;  // a float's top exponent bit is clear
  for (int p = 0; p < panels.count() && !is_float(format); p++) {
    for (int g = 0; g < groups; g++) {
      for (size_t at = 0; at < value_bytes(format); at++) {
        constexpr uint8_t kExtremes[] = {0x00, 0xff, 0x77, 0x7f, 0x80};
        const int row = p * kLanes + at / 4 % kLanes;
        panels.group(p, g)[at] = row < 5 ? kExtremes[row] : random();
      }
    }
  }
  return panels;
}

std::vector<float> activations(int columns) {
  std::vector<float> x = noise(kTokens * columns);
  const float constants[] = {1, -1, 0, -0.0f, 1e-41f};
  for (int token = 0; token < 5; token++) std::fill_n(&x[token * columns], columns, constants[token]);
  for (int at = 0; at < columns; at++) x[5 * columns + at] = at % 32 ? at % 32 - 15.5f : 127;  // ties
  x[6 * columns + 40] = NAN;
  x[7 * columns + 3] = -INFINITY;
  x[8 * columns + 77] = 3e4;
  return x;
}

Bits products(Machine& machine, Format format, int chunk) {
  const Matrix matrix({random_panels(machine, format)}, noise(kRows));
  const std::vector<float> x = activations(matrix.columns()), residual = noise(kTokens * kRows);
  std::vector<float> out(kTokens * kRows), rows(matrix.columns());
  for (int at = 0; at < kTokens; at += chunk) {
    matrix.multiply(machine, &x[at * matrix.columns()], std::min(chunk, kTokens - at), &residual[at * kRows],
                    &out[at * kRows]);
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  expect(std::all_of(out.begin() + 8 * kRows, out.end(), is_finite), "finite inputs gave an output that is not");
  Bits bits;
  bits.add(out);
  for (int row = 0; row < kRows; row += 3) matrix.add_row_to(row, rows.data());
  bits.add(rows);
  return bits;
}

Bits quantized(Machine& machine, int width) {
  constexpr int kColumns = 75, kGroups = 3;
  std::vector<float> floats = noise(kRows * kColumns);
  const float odd[] = {0, -0.0f, 3, 1e-12f, 1e-41f, 1e9f};
  for (int row = 0; row < 6; row++) std::fill_n(&floats[row * kColumns], 40, odd[row]);
  floats[6 * kColumns + 5] = floats[7 * kColumns + 31] = NAN;
  floats[8 * kColumns] = INFINITY;
  std::vector<uint8_t> values(floats.size());
  std::vector<Half> scales(kRows * kGroups), zeros(scales);
  quantize(machine, {Format::kFloat32, floats.data(), kRows, kColumns}, width, values.data(), scales.data(),
           zeros.data());
  Bits bits;
  bits.add(values);
  for (Half half : scales) bits.add(half_to_float(half));
  for (Half half : zeros) bits.add(half_to_float(half));
  return bits;
}

// Sums that lie a hair from halfway between two floats, which rounding first to a double gets wrong.
void check_fusing(Machine& machine, const std::string& name) {
  std::vector<float> weights;
  for (int exponent : {-149, -140, -60, 0, 90}) {
    for (int steps = 0; steps < 4; steps++) {
      for (float sign : {1, -1}) {
        const float last = std::ldexp(1.0f, exponent),
                    sum = (exponent == -149 ? 0x1p22f + steps : 0x1p23f + steps) * last;
        for (float direction : {1, -1})
          weights.insert(weights.end(), {sign * sum, direction * std::ldexp(1 + 0x1p-23f, exponent + 29)});
      }
    }
  }
  const int rows = weights.size() / 2;
  const float x[] = {1, 0x1p-30f * (1 - 0x1p-23f)};
  std::vector<float> out(rows);
  Matrix({Panels(machine, FloatWeights{Format::kFloat32, weights.data(), rows, 2})}, {})
      .multiply(machine, x, 1, nullptr, out.data());
  int traps = 0;
  for (int row = 0; row < rows; row++) {
    const float sum = weights[2 * row], factor = weights[2 * row + 1], fused = std::fmaf(factor, x[1], sum);
    expect(out[row] == fused, name + " does not fuse, in row " + std::to_string(row));
    traps += float(double(factor) * x[1] + sum) != fused;
  }
  expect(traps >= rows / 4, "the sums do not tell fusing from rounding twice");
}

// As experts are multiplied: each matrix has its own few rows of one input, and some have none.
void check_gathering(Machine& machine, const std::string& name) {
  const std::vector<float> x = noise(kTokens * 512);
  const std::vector<std::vector<int32_t>> chosen{{3}, {}, {20, 0, 3, 4, 5, 6, 7}, {1, 1}, {}};
  std::vector<Matrix> matrices;
  std::vector<std::vector<float>> outs;
  std::vector<Product> all;
  for (size_t i = 0; i < chosen.size(); i++) {
    matrices.emplace_back(
        std::vector{random_panels(machine, Format(int(Format::kQ4K) + i % 4)), random_panels(machine, Format::kQ6K)},
        noise(2 * kRows));
    outs.emplace_back(chosen[i].size() * 2 * kRows);
  }
  for (size_t i = 0; i < chosen.size(); i++) {
    all.push_back({&matrices[i], x.data(), chosen[i].data(), int(chosen[i].size()), nullptr, outs[i].data()});
  }
  Matrix::multiply_all(machine, all);
  for (size_t i = 0; i < chosen.size(); i++) {
    std::vector<float> alone(outs[i].size());
    for (size_t t = 0; t < chosen[i].size(); t++)
      matrices[i].multiply(machine, &x[chosen[i][t] * 512], 1, nullptr, &alone[t * 2 * kRows]);
    expect(alone == outs[i], name + " multiplies gathered rows differently");
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> names(arguments + 1, arguments + count);
  Machine portable("portable", 1);
  for (int index = 0; index < kFormats; index++) {
    const Bits reference = products(portable, Format(index), kTokens);
    reference.print("format " + std::to_string(index));
    for (const std::string& name : names) {
      Machine machine(name, 2);
      for (int chunk : {1, 2, 3, 4, 5, 6, 7, 13, kTokens}) {
        expect(
            products(machine, Format(index), chunk) == reference,
            name + " differs in format " + std::to_string(index) + ", " + std::to_string(chunk) + " tokens at a time");
      }
    }
  }
  for (int width : {4, 8}) {
    const Bits reference = quantized(portable, width);
    reference.print("quantize " + std::to_string(width));
    for (const std::string& name : names) {
      Machine machine(name, 2);
      expect(quantized(machine, width) == reference, name + " quantizes differently");
    }
  }
  for (const std::string& name : names) {
    Machine machine(name, 3);
    check_fusing(machine, name);
    check_gathering(machine, name);
  }
  return failures > 0 || names.empty();
}
