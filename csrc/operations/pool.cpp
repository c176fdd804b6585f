// One vector for a whole text, in the place of its last row.
#include <algorithm>

#include "operation.h"

namespace baton {
namespace {

struct Pool : Operation {
  Pool(const Definition& given, const Cache&) : x(given.get<Input>("x")) {
    const auto how = given.get<std::string>("how");
    require(how == "mean" || how == "first", "a text is pooled by its mean or its first row");
    mean = how == "mean";
    width = x.width;
    needs = Needs::kAllRows;
  }

  void check(const Span& span) const override {
    require(span.start == 0 && span.outputs <= 1, "a pooled span is a whole text, with one output");
  }

  void run(const Pass& pass, float* out) const override {
    pass.machine.pool.run(pass.batch.runs.size(), [&](int index) {
      const Run& run = pass.batch.runs[index];
      float* sum = out + (run.first + run.count - 1) * width;
      std::copy_n(pass.row(x, run.first), width, sum);
      if (!mean) return;
      for (int row = run.first + 1; row < run.first + run.count; row++) {
        std::transform(sum, sum + width, pass.row(x, row), sum, std::plus());
      }
      for (size_t i = 0; i < width; i++) sum[i] /= run.count;
    });
  }

  Input x;
  bool mean;
};
BATON_OPERATION(Pool);

}  // namespace
}  // namespace baton
