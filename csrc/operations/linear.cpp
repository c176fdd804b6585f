// A linear layer, and what each row's adapter adds to it.
#include <algorithm>

#include "operation.h"

namespace baton {
namespace {

constexpr size_t kAdapterRows = 24;  // in one task

struct Linear : Operation {
  Linear(const Definition& given, const Cache&)
      : x(given.get<Input>("x")), residual(given.find<Input>("residual")), matrix(given.get<Weights>("matrix")) {
    width = matrix->rows();
    require(x.width == size_t(matrix->columns()), "a matrix must have as many columns as its input");
    require(!residual || residual->width == width, "a residual must be as wide as the matrix has rows");
  }

  void run(const Pass& pass, float* out) const override {
    matrix->multiply(pass.machine, pass.row(x), pass.batch.rows.size(), residual ? pass.row(*residual) : nullptr, out);
    if (std::ranges::any_of(pass.batch.runs, [](const Run& run) { return run.span->adapter; })) adapt(pass, out);
  }

  // An adapter's matrices are small, so each is one thread's work, for all the rows that use it.
  void adapt(const Pass& pass, float* out) const {
    std::map<const Adapter*, std::vector<int>> users;
    for (size_t row = 0; row < pass.batch.rows.size(); row++) {
      if (const Adapter* adapter = pass.batch.rows[row].span->adapter) users[adapter].push_back(row);
    }
    std::vector<std::pair<const LowRank*, std::span<const int>>> tasks;
    for (const auto& [adapter, rows] : users) {
      for (const LowRank& part : (*adapter)[pass.index]) {
        for (size_t at = 0; at < rows.size(); at += kAdapterRows) {
          tasks.emplace_back(&part, std::span(rows).subspan(at, std::min(kAdapterRows, rows.size() - at)));
        }
      }
    }
    pass.machine.pool.run(tasks.size(), [&](int task) {
      const auto [part, rows] = tasks[task];
      const Panels &down = part->down->parts()[0], &up = part->up->parts()[0];
      const float* inputs[kAdapterRows];
      float* outputs[kAdapterRows];
      for (size_t r = 0; r < rows.size(); r++) {
        inputs[r] = pass.row(x, rows[r]);
        outputs[r] = out + rows[r] * width + part->first_row;
      }
      pass.machine.kernels.add_low_rank({
          .tokens = int(rows.size()),
          .columns = down.columns,
          .rank = down.rows,
          .rows = up.rows,
          .down = reinterpret_cast<const float*>(down.panel(0)),
          .up = reinterpret_cast<const float*>(up.panel(0)),
          .down_stride = panel_bytes(down.format, down.groups) / sizeof(float),
          .up_stride = panel_bytes(up.format, up.groups) / sizeof(float),
          .x = inputs,
          .out = outputs,
      });
    });
  }

  Input x;
  std::optional<Input> residual;
  Weights matrix;
};
BATON_OPERATION(Linear);

}  // namespace
}  // namespace baton
