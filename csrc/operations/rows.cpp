// The operations that make each row from the same row of their inputs.
#include <algorithm>

#include "exact_math.h"
#include "operation.h"

namespace baton {
namespace {

struct Embed : RowOperation<Embed> {
  Embed(const Definition& given, const Cache&)
      : table(given.get<Weights>("table")), offset(given.find<int>("offset").value_or(0)) {
    const auto name = given.find<std::string>("by").value_or("token");
    require(name == "token" || name == "position" || name == "text", "rows are by token, position or text");
    by = name == "token" ? kToken : name == "position" ? kPosition : kText;
    require(offset >= 0 && offset + (by == kText) < table->rows(), "a table has too few rows");
    width = table->columns();
  }

  void check(const Span& span) const override {
    const int rows = table->rows() - offset;
    for (size_t i = 0; by == kToken && i < span.tokens.size(); i++) {
      require(span.tokens[i] >= 0 && span.tokens[i] < rows, "a token id is outside the vocabulary");
    }
    require(by != kPosition || span.start + int(span.tokens.size()) <= rows,
            "a position is outside the model's context");
  }

  void compute(const Pass& pass, int index, float* out) const {
    const Row& row = pass.batch.rows[index];
    const bool second = row.span->second_text && row.position >= row.span->second_text;
    std::fill_n(out, width, 0.0f);
    table->add_row_to(offset + (by == kToken ? row.token : by == kPosition ? row.position : second), out);
  }

  Weights table;
  int offset;
  enum { kToken, kPosition, kText } by;
};
BATON_OPERATION(Embed);

struct Rope : RowOperation<Rope> {
  Rope(const Definition& given, const Cache&)
      : frequencies(given.get<Vector>("frequencies")), gain(given.get<float>("gain")) {
    require(std::ranges::all_of(frequencies, [](float each) { return each >= -1e6f && each <= 1e6f; }),
            "a RoPE frequency is out of range");
    width = 2 * frequencies.size();
  }

  void compute(const Pass& pass, int row, float* out) const {
    for (size_t i = 0; i < width / 2; i++) {
      const auto [cos, sin] = cos_sin(float(pass.batch.rows[row].position) * frequencies[i]);  // rounded as in training
      out[i] = float(cos) * gain;
      out[width / 2 + i] = float(sin) * gain;
    }
  }

  Vector frequencies;
  float gain;
};
BATON_OPERATION(Rope);

struct Norm : RowOperation<Norm> {
  Norm(const Definition& given, const Cache&)
      : x(given.get<Input>("x")),
        weight(given.get<Vector>("weight")),
        bias(given.find<Vector>("bias").value_or(Vector())),
        epsilon(given.get<float>("epsilon")) {
    require(!weight.empty() && x.width % weight.size() == 0 && (bias.empty() || bias.size() == weight.size()),
            "a norm must be as wide as its input, or as an equal part of it");
    width = x.width;
  }

  void compute(const Pass& pass, int row, float* out) const {
    for (size_t at = 0; at < width; at += weight.size()) {
      pass.machine.kernels.normalize(pass.row(x, row) + at, weight.data(), bias.empty() ? nullptr : bias.data(),
                                     epsilon, weight.size(), out + at);
    }
  }

  Input x;
  Vector weight, bias;
  float epsilon;
};
BATON_OPERATION(Norm);

struct Activate : RowOperation<Activate> {
  Activate(const Definition& given, const Cache&)
      : x(given.get<Input>("x")),
        function(activation_named(given.get<std::string>("function"))),
        gated(given.get<bool>("gated")) {
    require(!gated || x.width % 2 == 0, "a gated activation needs an even width");
    width = gated ? x.width / 2 : x.width;
  }

  void compute(const Pass& pass, int row, float* out) const {
    const float* in = pass.row(x, row);
    pass.machine.kernels.activate(function, in, gated ? in + width : nullptr, width, out);
  }

  Input x;
  Activation function;
  bool gated;
};
BATON_OPERATION(Activate);

struct Add : RowOperation<Add> {
  Add(const Definition& given, const Cache&) : x(given.get<Input>("x")), y(given.get<Input>("y")) {
    require(x.width == y.width, "terms must be equally wide");
    width = x.width;
  }

  void compute(const Pass& pass, int row, float* out) const {
    std::transform(pass.row(x, row), pass.row(x, row + 1), pass.row(y, row), out, std::plus());
  }

  Input x, y;
};
BATON_OPERATION(Add);

// out = x * factors, where there is one factor for each element or one for all.
void multiply(const float* x, size_t size, const float* factors, size_t count, float* out) {
  if (count == size) return void(std::transform(x, x + size, factors, out, std::multiplies()));
  std::transform(x, x + size, out, [factor = *factors](float value) { return value * factor; });
}

struct Multiply : RowOperation<Multiply> {
  Multiply(const Definition& given, const Cache&) : x(given.get<Input>("x")), y(given.get<Input>("y")) {
    require(y.width == x.width || y.width == 1, "a factor must be as wide as the other, or one number");
    width = x.width;
  }

  void compute(const Pass& pass, int row, float* out) const {
    multiply(pass.row(x, row), width, pass.row(y, row), y.width, out);
  }

  Input x, y;
};
BATON_OPERATION(Multiply);

struct Scale : RowOperation<Scale> {
  Scale(const Definition& given, const Cache&) : x(given.get<Input>("x")), factors(given.get<Vector>("factors")) {
    require(factors.size() == x.width || factors.size() == 1, "factors must be as wide as the input, or one number");
    width = x.width;
  }

  void compute(const Pass& pass, int row, float* out) const {
    multiply(pass.row(x, row), width, factors.data(), factors.size(), out);
  }

  Input x;
  Vector factors;
};
BATON_OPERATION(Scale);

struct Slice : RowOperation<Slice> {
  Slice(const Definition& given, const Cache&) : x(given.get<Input>("x")), start(given.get<int>("start")) {
    const int end = given.get<int>("end");
    require(start >= 0 && start < end && size_t(end) <= x.width, "a slice is outside its input");
    width = end - start;
  }

  void compute(const Pass& pass, int row, float* out) const { std::copy_n(pass.row(x, row) + start, width, out); }

  Input x;
  int start;
};
BATON_OPERATION(Slice);

struct Pick : RowOperation<Pick> {
  Pick(const Definition& given, const Cache&) : x(given.get<Input>("x")), size(given.get<int>("size")) {
    require(size > 0, "a run needs elements");
    for (float run : given.get<Vector>("order")) {
      require(run >= 0 && run < x.width / size, "a run is outside its input");
      starts.push_back(size_t(run) * size);
    }
    width = starts.size() * size;
  }

  void compute(const Pass& pass, int row, float* out) const {
    for (size_t start : starts) out = std::copy_n(pass.row(x, row) + start, size, out);
  }

  Input x;
  int size;
  std::vector<size_t> starts;
};
BATON_OPERATION(Pick);

struct ScaleByPosition : RowOperation<ScaleByPosition> {
  ScaleByPosition(const Definition& given, const Cache&)
      : x(given.get<Input>("x")),
        factors(given.get<Vector>("factors")),
        period(given.get<int>("period")),
        columns(given.get<int>("columns")) {
    require(!factors.empty() && period > 0 && size_t(columns) <= x.width, "a scale does not fit its input");
    width = x.width;
  }

  void compute(const Pass& pass, int row, float* out) const {
    const size_t index = std::min<size_t>(pass.batch.rows[row].position / period, factors.size() - 1);
    multiply(pass.row(x, row), columns, &factors[index], 1, out);
    std::copy(pass.row(x, row) + columns, pass.row(x, row + 1), out + columns);
  }

  Input x;
  Vector factors;
  int period, columns;
};
BATON_OPERATION(ScaleByPosition);

}  // namespace

Activation activation_named(const std::string& name) {
  static const std::map<std::string, Activation> known{{"silu", Activation::kSilu},
                                                       {"gelu_tanh", Activation::kGeluTanh},
                                                       {"gelu", Activation::kGelu},
                                                       {"sigmoid", Activation::kSigmoid},
                                                       {"tanh", Activation::kTanh}};
  require(known.contains(name), "there is no such activation");
  return known.at(name);
}

}  // namespace baton
