// A short causal convolution of each channel by itself. The state is the rows before the span, oldest first.
#include <algorithm>

#include "operation.h"

namespace baton {
namespace {

constexpr size_t kChannels = 512;  // in one task

struct Convolve : Operation {
  Convolve(const Definition& given, const Cache& cache)
      : x(given.get<Input>("x")),
        weights(given.get<Vector>("weights")),
        bias(given.find<Vector>("bias").value_or(Vector(x.width))),
        layer(given.get<int>("layer")),
        earlier(weights.size() / x.width - 1) {
    width = x.width;
    needs = Needs::kAllRows;
    require(earlier > 0 && weights.size() % width == 0 && bias.size() == width, "a convolution does not fit its input");
    require(cache.layer(layer).floats == earlier * width, "a convolution does not fit its state");
  }

  void run(const Pass& pass, float* out) const override {
    const int slices = (width + kChannels - 1) / kChannels;
    pass.machine.pool.run(pass.batch.runs.size() * slices, [&](int task) {
      const Run& run = pass.batch.runs[task / slices];
      const size_t first = task % slices * kChannels, count = std::min(kChannels, width - first);
      float* state = pass.cache.recurrent_state(layer, *run.span) + first;
      for (int row = 0; run.span->start == 0 && row < earlier; row++) std::fill_n(state + row * width, count, 0.0f);
      const auto input = [&](int row) {
        return row < 0 ? state + (earlier + row) * width : pass.row(x, run.first + row) + first;
      };
      for (int row = 0; row < run.count; row++) {
        float* sum = out + (run.first + row) * width + first;
        std::copy_n(&bias[first], count, sum);
        for (int tap = 0; tap <= earlier; tap++) {
          pass.machine.kernels.add_products(input(row - earlier + tap), &weights[tap * width + first], count, sum);
        }
      }
      for (int row = 0; row < earlier; row++) std::copy_n(input(run.count - earlier + row), count, state + row * width);
    });
  }

  Input x;
  Vector weights, bias;
  int layer, earlier;
};
BATON_OPERATION(Convolve);

}  // namespace
}  // namespace baton
