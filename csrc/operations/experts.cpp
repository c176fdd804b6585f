// A mixture of experts: the choice of a row's experts, and their weighted sum.
#include <algorithm>
#include <numeric>

#include "memory.h"
#include "operation.h"

namespace baton {
namespace {

constexpr int kMostChosen = 256;

struct Route : RowOperation<Route> {
  Route(const Definition& given, const Cache&)
      : x(given.get<Input>("x")),
        count(given.get<int>("count")),
        sigmoid(given.get<std::string>("function") == "sigmoid"),
        normalized(given.get<bool>("normalized")),
        epsilon(given.get<float>("epsilon")),
        bias(given.find<Vector>("bias").value_or(Vector(x.width))),
        choice_bias(given.find<Vector>("choice_bias").value_or(Vector(x.width))),
        scales(given.find<Vector>("scales").value_or(Vector(x.width, 1))) {
    require(count > 0 && count <= kMostChosen && size_t(count) <= x.width, "too many experts are chosen");
    require(bias.size() == x.width && choice_bias.size() == x.width && scales.size() == x.width,
            "a router needs one bias or scale for each expert");
    width = 2 * count;
  }

  void compute(const Pass& pass, int row, float* out) const {
    const Kernels& kernels = pass.machine.kernels;
    const int experts = x.width;
    thread_local Scratch<float> scratch;
    float *scores = scratch.reserve(2 * experts), *weights = scores + experts, total = 1;
    std::transform(bias.begin(), bias.end(), pass.row(x, row), scores, std::plus());
    if (sigmoid) {
      kernels.activate(Activation::kSigmoid, scores, nullptr, experts, weights);
      std::transform(choice_bias.begin(), choice_bias.end(), weights, scores, std::plus());
    } else {
      total = kernels.exponentiate(scores, experts, kernels.maximum(scores, experts), 1, weights);
    }
    int best[kMostChosen];
    choose(kernels, scores, best);
    if (normalized) {
      total = std::accumulate(best, best + count, epsilon * total, [&](float sum, int e) { return sum + weights[e]; });
    }
    for (int i = 0; i < count; i++) {
      out[i] = best[i];
      out[count + i] = weights[best[i]] / total * scales[best[i]];
    }
  }

  // Best first. They are `count` different experts even if scores are NaN.
  void choose(const Kernels& kernels, const float* scores, int* best) const {
    const auto insert = [&](int expert, int at) {
      for (; at > 0 && scores[expert] > scores[best[at - 1]]; at--) best[at] = best[at - 1];
      best[at] = expert;
    };
    const auto next = [&](int from) { return kernels.next_above(scores, from, x.width, scores[best[count - 1]]); };
    for (int expert = 0; expert < count; expert++) insert(expert, expert);
    for (int expert = next(count); size_t(expert) < x.width; expert = next(expert + 1)) insert(expert, count - 1);
  }

  Input x;
  int count;
  bool sigmoid, normalized;
  float epsilon;
  Vector bias, choice_bias, scales;
};
BATON_OPERATION(Route);

// A visit is one row's turn with one expert. Visits are sorted by expert, so a step reads each chosen expert once.
struct Visits {
  Visits(const Pass& pass, Input route, int experts) : starts(experts + 1) {
    const size_t count = route.width / 2, total = pass.batch.rows.size() * count;
    const auto expert_of = [&](size_t choice) {
      const float number = pass.row(route, choice / count)[choice % count];
      return number >= 0 && number < experts ? int(number) : 0;
    };
    for (size_t choice = 0; choice < total; choice++) starts[expert_of(choice)]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    rows.resize(total);
    of_choice.resize(total);
    for (size_t choice = total; choice-- > 0;) rows[of_choice[choice] = --starts[expert_of(choice)]] = choice / count;
  }

  std::vector<int32_t> starts;     // each expert's first visit, and then their number
  std::vector<int32_t> rows;       // by visit
  std::vector<int32_t> of_choice;  // the visit, by [row][rank]
};

struct Experts : Operation {
  Experts(const Definition& given, const Cache&)
      : x(given.get<Input>("x")),
        route(given.get<Input>("route")),
        residual(given.find<Input>("residual")),
        gate_up(given.get<std::vector<Weights>>("gate_up")),
        down(given.get<std::vector<Weights>>("down")),
        function(activation_named(given.get<std::string>("function"))),
        limit(given.find<float>("limit")),
        slope(given.get<float>("slope")) {
    require(!down.empty() && down.size() == gate_up.size() && down[0], "each expert needs two matrices");
    width = x.width;
    inner = down[0]->columns();
    const auto has_shape = [](size_t rows, size_t columns) {
      return [=](const Weights& each) {
        return each && size_t(each->rows()) == rows && size_t(each->columns()) == columns;
      };
    };
    require(
        std::ranges::all_of(gate_up, has_shape(2 * inner, width)) && std::ranges::all_of(down, has_shape(width, inner)),
        "an expert's matrices do not fit its input");
    require(route.width % 2 == 0 && (!residual || residual->width == width), "a route or a residual does not fit");
  }

  void run(const Pass& pass, float* out) const override {
    const Kernels& kernels = pass.machine.kernels;
    const Visits visits(pass, route, down.size());
    const size_t total = visits.rows.size(), count = route.width / 2;
    thread_local Scratch<float> scratch;
    float* hidden = scratch.reserve(total * (inner + std::max(2 * inner, width)));
    float* wide = hidden + total * inner;  // [gate | up], and later the experts' results

    multiply(pass, visits, gate_up, pass.row(x), true, wide);
    pass.machine.pool.run(total, 8, [&](int visit) {
      const float *gate = wide + visit * 2 * inner, *up = gate + inner;
      limit ? kernels.clamped_swiglu(gate, up, *limit, slope, inner, hidden + visit * inner)
            : kernels.activate(function, gate, up, inner, hidden + visit * inner);
    });
    multiply(pass, visits, down, hidden, false, wide);

    // In the order of the row's own ranking, which no other row can change.
    pass.machine.pool.run(pass.batch.rows.size(), 2, [&](int row) {
      float* sum = out + row * width;
      residual ? std::copy_n(pass.row(*residual, row), width, sum) : std::fill_n(sum, width, 0.0f);
      for (size_t rank = 0; rank < count; rank++) {
        const float weight = pass.row(route, row)[count + rank];
        kernels.add_scaled(wide + visits.of_choice[row * count + rank] * width, weight, width, sum);
      }
    });
  }

  // `in` has a row for each row of the batch if `by_row`, or else for each visit, as `out` has.
  static void multiply(const Pass& pass, const Visits& visits, const std::vector<Weights>& matrices, const float* in,
                       bool by_row, float* out) {
    std::vector<Product> products;
    for (size_t expert = 0; expert < matrices.size(); expert++) {
      const Matrix& matrix = *matrices[expert];
      const size_t first = visits.starts[expert];
      if (const int tokens = visits.starts[expert + 1] - first) {
        products.push_back({.matrix = &matrix,
                            .x = by_row ? in : in + first * matrix.columns(),
                            .gather = by_row ? &visits.rows[first] : nullptr,
                            .tokens = tokens,
                            .residual = nullptr,
                            .out = out + first * matrix.rows()});
      }
    }
    Matrix::multiply_all(pass.machine, products);
  }

  Input x, route;
  std::optional<Input> residual;
  std::vector<Weights> gate_up, down;
  Activation function;
  std::optional<float> limit;
  float slope;
  size_t inner;
};
BATON_OPERATION(Experts);

}  // namespace
}  // namespace baton
