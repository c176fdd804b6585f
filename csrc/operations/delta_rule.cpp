// The gated delta rule for a whole step. A task is one span and one value head, or a part of that head's columns.
#include <algorithm>

#include "operation.h"

namespace baton {
namespace {

struct DeltaRule : Operation {
  DeltaRule(const Definition& given, const Cache& cache)
      : x(given.get<Input>("x")),
        write(given.get<Input>("write")),
        forget(given.get<Input>("forget")),
        forget_bias(given.get<Vector>("forget_bias")),
        rates(given.get<Vector>("rates")),
        layer(given.get<int>("layer")),
        heads(rates.size()),
        key_heads(given.get<int>("key_heads")),
        key_size(given.get<int>("key_size")),
        value_size(given.get<int>("value_size")) {
    require(key_size > 0 && key_size <= kLargestKey && key_size % 2 == 0, "the key size must be even and at most 256");
    require(value_size > 0 && value_size <= kLargestHead, "the value size must be at most 1024");
    require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "value heads must be a multiple of key heads");
    width = size_t(heads) * value_size;
    needs = Needs::kAllRows;
    require(x.width == 2 * size_t(key_heads) * key_size + width, "the input does not match the heads");
    require(write.width == rates.size() && forget.width == rates.size() && forget_bias.size() == rates.size(),
            "each value head needs its gates");
    require(cache.layer(layer).floats == size_t(heads) * key_size * padded(value_size),
            "the delta rule does not fit its state");
  }

  void run(const Pass& pass, float* out) const override {
    // Counted by the rows, so that one prompt among many replies is still shared out finely.
    const auto& runs = pass.batch.runs;
    const size_t longest = std::ranges::max(runs, {}, &Run::count).count, strips = padded(value_size) / kLanes;
    const size_t wanted = 3 * pass.machine.pool.size() * longest / (pass.batch.rows.size() * heads);
    const int columns = strips / std::clamp<size_t>(wanted, 1, strips) * kLanes;
    const int parts = (value_size + columns - 1) / columns;
    pass.machine.pool.run(runs.size() * heads * parts, [&](int task) {
      const int column = task % parts * columns, head = task / parts % heads;
      advance(pass, runs[task / parts / heads], head, column, std::min(columns, value_size - column), out);
    });
  }

  void advance(const Pass& pass, const Run& run, size_t head, int column, int columns, float* out) const {
    float* state = pass.cache.recurrent_state(layer, *run.span) + (head * padded(value_size) + column) * key_size;
    if (run.span->start == 0) std::fill_n(state, padded(columns) * key_size, 0.0f);
    const size_t keys = size_t(key_heads) * key_size, key = head / (heads / key_heads) * key_size;
    const float* row = pass.row(x, run.first);
    pass.machine.kernels.delta_rule({
        .tokens = run.count,
        .key_size = key_size,
        .columns = columns,
        .queries = row + key,
        .keys = row + keys + key,
        .values = row + 2 * keys + head * value_size + column,
        .write = pass.row(write, run.first) + head,
        .forget = pass.row(forget, run.first) + head,
        .stride = x.width,
        .gate_stride = write.width,
        .out_stride = width,
        .forget_bias = forget_bias[head],
        .rate = rates[head],
        .state = state,
        .out = out + run.first * width + head * value_size + column,
    });
  }

  Input x, write, forget;
  Vector forget_bias, rates;
  int layer, heads, key_heads, key_size, value_size;
};
BATON_OPERATION(DeltaRule);

}  // namespace
}  // namespace baton
