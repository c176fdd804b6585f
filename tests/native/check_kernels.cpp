// Runs each row kernel on awkward values, and a small model of awkward sizes with its sampler. The instruction
// sets that the arguments name must give the portable path's bits, however the tokens are cut. Needs no Python,
// so it runs under sanitizers and emulators.
#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "bits.h"
#include "half.h"
#include "sampler.h"

using namespace baton;

namespace {

constexpr int kTokens = 141, kHidden = 75, kHeads = 6, kKvHeads = 2, kHeadSize = 26, kInner = 97, kVocabulary = 203;

std::vector<float> noise(size_t count, float spread) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = spread * (random() / 0x1p31f - 1);
  return values;
}

Panels random_panels(Machine& machine, Format format, int rows, int columns) {
  const std::vector<float> floats = noise(rows * columns, 0.2f);
  const FloatWeights weights{Format::kFloat32, floats.data(), rows, columns};
  if (format == Format::kFloat32) return Panels(machine, weights);
  if (is_float(format)) {
    std::vector<uint16_t> bits;
    for (float value : floats) bits.push_back(format == Format::kFloat16 ? float_to_half(value) : to_bits(value) >> 16);
    return Panels(machine, FloatWeights{format, bits.data(), rows, columns});
  }
  const int bits = format == Format::kInt4 ? 4 : 8, groups = (columns + kGroup - 1) / kGroup;
  std::vector<uint8_t> values(rows * columns);
  std::vector<Half> scales(rows * groups), zeros(rows * groups);
  quantize(machine, weights, bits, values.data(), scales.data(), zeros.data());
  std::vector<int32_t> group_of(columns);
  for (int c = 0; c < columns; c++) group_of[c] = format == Format::kInt8Zeros ? c % groups : c / kGroup;
  if (format == Format::kInt8Zeros) std::ranges::fill(zeros, float_to_half(120));
  return Panels(machine, {bits, values.data(), scales.data(), zeros.data(), group_of.data(), rows, columns, groups,
                          format == Format::kInt8});
}

Bits run(const std::string& instruction_set, Format format, int threads, int chunk) {
  const auto machine = std::make_shared<Machine>(instruction_set, threads);
  const auto matrix = [&](int rows, int columns) {
    return std::make_shared<Matrix>(std::vector{random_panels(*machine, format, rows, columns)}, noise(rows, 0.1f));
  };
  std::vector<int32_t> pages((kTokens + kPageTokens - 1) / kPageTokens);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<Definition> operations;
  const auto add = [&](const char* kind, std::map<std::string, Definition::Field> fields) {
    operations.push_back({kind, std::move(fields)});
    return Input{int(operations.size()) - 1, 0};
  };
  const Weights table = matrix(kVocabulary, kHidden);
  Input x = add("Embed", {{"table", table}});
  const Input rope = add("Rope", {{"frequencies", noise(kHeadSize / 2, 1)}, {"gain", 1.0}});
  for (int layer = 0; layer < 2; layer++) {
    Input y =
        add("Norm", {{"x", x}, {"weight", noise(kHidden, 2)}, {"bias", noise(layer * kHidden, 1)}, {"epsilon", 1e-5}});
    y = add("Linear", {{"x", y}, {"matrix", matrix((kHeads + 2 * kKvHeads) * kHeadSize, kHidden)}});
    const Vector norm = noise(layer * kHeadSize, 2);
    y = add("Attend", {{"x", y},
                       {"rope", rope},
                       {"layer", double(layer)},
                       {"heads", double(kHeads)},
                       {"kv_heads", double(kKvHeads)},
                       {"head_size", double(kHeadSize)},
                       {"scale", 0.2},
                       {"window", layer ? 37.0 : INT_MAX},
                       {"query_norm", norm},
                       {"key_norm", norm},
                       {"norm_epsilon", 1e-5},
                       {"sinks", noise(layer * kHeads, 1)},
                       {"soft_cap", 9.0 * layer}});
    x = add("Linear", {{"x", y}, {"matrix", matrix(kHidden, kHeads * kHeadSize)}, {"residual", x}});
    y = add("Linear", {{"x", x}, {"matrix", matrix(layer ? kInner : 2 * kInner, kHidden)}});
    if (layer) y = add("Convolve", {{"x", y}, {"weights", noise(3 * kInner, 1)}, {"layer", 2.0}});
    y = add("Activate", {{"x", y}, {"function", layer ? "gelu_tanh" : "silu"}, {"gated", double(!layer)}});
    x = add("Linear", {{"x", y}, {"matrix", matrix(kHidden, kInner)}, {"residual", x}});
  }
  const auto linear = [&](Input from, int rows, int columns) {
    return add("Linear", {{"x", from}, {"matrix", matrix(rows, columns)}});
  };
  const Input gates = linear(x, 2, kHidden);
  const Input delta = add("DeltaRule", {{"x", linear(x, 2 * 6 + 2 * 19, kHidden)},
                                        {"write", gates},
                                        {"forget", gates},
                                        {"forget_bias", noise(2, 1)},
                                        {"rates", Vector{-0.1f, -2}},
                                        {"layer", 3.0},
                                        {"key_heads", 1.0},
                                        {"key_size", 6.0},
                                        {"value_size", 19.0}});
  const Input route = add("Route", {{"x", linear(delta, 3, 2 * 19)},
                                    {"count", 2.0},
                                    {"function", "softmax"},
                                    {"normalized", 1.0},
                                    {"epsilon", 0.0}});
  const Weights gate_up = matrix(2 * 9, kHidden), down = matrix(kHidden, 9);
  x = add("Experts", {{"x", x},
                      {"route", route},
                      {"residual", x},
                      {"gate_up", std::vector(3, gate_up)},
                      {"down", std::vector(3, down)},
                      {"function", "silu"},
                      {"slope", 1.0}});
  x = add("Linear", {{"x", delta}, {"matrix", matrix(kHidden, 2 * 19)}, {"residual", x}});
  const int ring = (37 + chunk + kPageTokens - 1) / kPageTokens;
  const std::vector<LayerCache> layers{
      {kKvHeads, kHeadSize}, {kKvHeads, kHeadSize, ring}, {.floats = 2 * kInner}, {.floats = 2 * 6 * padded(19)}};
  Program program(machine, std::make_shared<Cache>(layers, pages.size(), 1), operations, table, 30);

  std::vector<float> logits(kTokens * kVocabulary);
  Bits bits;
  const std::vector<Scored> bias{{5, 2}};
  const std::vector<int32_t> mask{-1, 0, 0x55aa55aa, 7, -1, -1};
  for (int start = 0; start < kTokens; start += chunk) {
    const int count = std::min(chunk, kTokens - start);
    std::vector<int32_t> tokens(count);
    std::iota(tokens.begin(), tokens.end(), start);
    program.run({{tokens, start, pages, count, 0}});
    program.outputs(0, count, &logits[start * kVocabulary]);
    std::vector<Draw> draws;
    for (int at : tokens) {
      draws.push_back({.position = uint64_t(at),
                       .top_p = 0.9,
                       .top_k = at % 3 * 20,
                       .presence_penalty = 1,
                       .bias = bias,
                       .output = {at, 3, 3},
                       .logprobs = 4});
      if (at % 2) draws.back().mask = mask;
    }
    for (const Drawn& drawn : sample(program, draws, kVocabulary - 2)) {
      bits.add(drawn.token);
      bits.add(float(drawn.logprob));
      for (const auto& [token, logprob] : drawn.top) bits.add(token), bits.add(float(logprob));
    }
  }
  expect(std::ranges::all_of(logits, [](float x) { return std::isfinite(x); }), "the model's logits are not finite");
  bits.add(logits);
  return bits;
}

// One odd value at a time, in a register's first lane, in a later one and in the tail.
Bits rows(const std::string& instruction_set) {
  constexpr int kSize = 42;
  const Machine machine(instruction_set, 1);
  const Kernels& kernels = machine.kernels;
  const std::vector<float> other = noise(kSize + 1, 2);
  Bits bits;
  for (float odd :
       {0.0f, -0.0f, NAN, -NAN, INFINITY, -INFINITY, 1e-41f, 3e38f, -200.0f, 65519.9f, 0x1.002p0f, 0x1p-25f}) {
    for (int place : {0, 21, kSize - 1}) {
      std::vector<float> x = noise(kSize, 30), out(kSize);
      x[place] = odd;
      const auto add = [&](auto kernel) {
        out = x;
        kernel(out.data());
        bits.add(out);
      };
      for (const float* second : {other.data(), static_cast<const float*>(nullptr)}) {
        add([&](float* y) { kernels.normalize(x.data(), &other[1], second, 1e-5f, kSize, y); });
        for (Activation function :
             {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu, Activation::kSigmoid, Activation::kTanh}) {
          add([&](float* y) { kernels.activate(function, x.data(), second, kSize, y); });
        }
      }
      add([&](float* y) { kernels.clamped_swiglu(x.data(), other.data(), 7, 1.702f, kSize, y); });
      add([&](float* y) { kernels.clamped_swiglu(other.data(), x.data(), 7, 1.702f, kSize, y); });
      add([&](float* y) { kernels.add_scaled(other.data(), 0.3f, kSize, y); });
      add([&](float* y) { kernels.soft_cap(9, kSize, y); });
      add([&](float* y) { kernels.add_products(x.data(), other.data(), kSize, y); });
      add([&](float* y) { kernels.rotate(other.data(), kSize, y); });
      add([&](float* y) { bits.add(kernels.exponentiate(x.data(), kSize, 30, 0.7f, y)); });
      std::vector<Half> halves(kSize);
      kernels.to_halves(x.data(), kSize, halves.data());
      for (Half half : halves) bits.add(half_to_float(half));
      bits.add(int(kernels.all_finite(x.data(), kSize)));
      bits.add(kernels.maximum(x.data(), kSize));
      bits.add(kernels.next_above(x.data(), 0, kSize, 29));
    }
  }
  return bits;
}

// A rank and rows that end within a panel, for each number of tokens that a pass may take.
Bits low_rank(const std::string& instruction_set) {
  constexpr int kTokens = 13, kColumns = 45, kRank = 19, kRows = 37;
  const Machine machine(instruction_set, 1);
  const std::vector<float> down = noise(2 * kColumns * kLanes, 1), up = noise(3 * kRank * kLanes, 2);
  const std::vector<float> x = noise(kTokens * kColumns, 3);
  Bits bits;
  for (int tokens = 1; tokens <= kTokens; tokens++) {
    std::vector<float> out = noise(kTokens * kRows, 4);
    const float* inputs[kTokens];
    float* outputs[kTokens];
    for (int t = 0; t < kTokens; t++) inputs[t] = &x[t * kColumns], outputs[t] = &out[t * kRows];
    machine.kernels.add_low_rank(
        {tokens, kColumns, kRank, kRows, down.data(), up.data(), kColumns * kLanes, kRank * kLanes, inputs, outputs});
    bits.add(out);
  }
  return bits;
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> names(arguments + 1, arguments + count);
  std::printf("kernel version %d\n", kKernelVersion);
  rows("portable").print("rows");
  for (const std::string& name : names) expect(rows(name) == rows("portable"), name + " differs in a row kernel");
  low_rank("portable").print("low rank");
  for (const std::string& name : names) expect(low_rank(name) == low_rank("portable"), name + " differs in an adapter");
  for (Format format : {Format::kFloat32, Format::kFloat16, Format::kBfloat16, Format::kInt8, Format::kInt8Zeros,
                        Format::kInt4, Format::kQ8_0}) {
    const std::string model = "model in format " + std::to_string(int(format));
    const Bits reference = run("portable", format, 1, kTokens);
    reference.print(model);
    for (const std::string& name : names) {
      expect(run(name, format, 1, 1) == reference, name + " differs on the " + model + ", a token at a time");
      expect(run(name, format, 3, 23) == reference, name + " differs on the " + model + ", on three threads");
    }
  }
  return failures > 0 || names.empty();
}
