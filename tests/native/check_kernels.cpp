// Runs a small layer of awkward sizes in every format. Each instruction set must agree with the portable
// path, and with itself bit for bit however the tokens are cut. Needs no Python, so it runs under
// sanitizers and emulators. The arguments name the instruction sets that must be present.
#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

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
  return Panels(machine, {bits, values.data(), scales.data(), zeros.data(), group_of.data(), rows, columns, groups});
}

struct Outcome {
  std::vector<float> logits, logprobs;
  std::vector<int> tokens;

  bool operator==(const Outcome&) const = default;
};

Outcome run(const std::string& instruction_set, Format format, int threads, int chunk) {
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
  const int ring = (37 + chunk + kPageTokens - 1) / kPageTokens;
  const std::vector<LayerCache> layers{{kKvHeads, kHeadSize}, {kKvHeads, kHeadSize, ring}, {.floats = 2 * kInner}};
  Program program(machine, std::make_shared<Cache>(layers, pages.size(), 1), operations, table, 30);

  Outcome outcome{std::vector<float>(kTokens * kVocabulary), {}, {}};
  const std::vector<Scored> bias{{5, 2}};
  const std::vector<int32_t> mask{-1, 0, 0x55aa55aa, 7, -1, -1};
  for (int start = 0; start < kTokens; start += chunk) {
    const int count = std::min(chunk, kTokens - start);
    std::vector<int32_t> tokens(count);
    std::iota(tokens.begin(), tokens.end(), start);
    program.run({{tokens, start, pages, count, 0}});
    program.outputs(0, count, &outcome.logits[start * kVocabulary]);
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
      outcome.tokens.push_back(drawn.token);
      outcome.logprobs.push_back(drawn.top.at(0).second);
    }
  }
  return outcome;
}

double relative_error(const std::vector<float>& got, const std::vector<float>& wanted) {
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); i++) {
    error += std::pow(got[i] - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main(int count, char** names) {
  int failures = 0;
  for (Format format :
       {Format::kFloat32, Format::kFloat16, Format::kBfloat16, Format::kInt8, Format::kInt8Zeros, Format::kInt4}) {
    const Outcome reference = run("portable", format, 1, kTokens);
    for (const std::string name : std::span(names + 1, count - 1)) {
      const Outcome whole = run(name, format, 2, kTokens);
      const double error =
          std::max(relative_error(whole.logits, reference.logits), relative_error(whole.logprobs, reference.logprobs));
      // A last-bit difference can move an 8-bit activation, or a searched scale, by a whole step.
      const bool close = error < (format == Format::kInt4 ? 2e-2 : 3e-4);
      const bool invariant = whole == run(name, format, 1, 1) && whole == run(name, format, 3, 23);
      std::printf("%-8s format %d: error %.1e%s%s\n", name.c_str(), int(format), error, close ? "" : " TOO LARGE",
                  invariant ? "" : " NOT INVARIANT");
      failures += !close || !invariant;
    }
  }
  return failures > 0 || count < 2;
}
