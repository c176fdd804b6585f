// What an operation is. Each one of backends/ops.py has a class of the same name in operations/.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>

#include "cache.h"

namespace baton {

// The result of an earlier operation: `width` floats a row.
struct Input {
  int index;
  size_t width;
};

using Weights = std::shared_ptr<const Matrix>;
using Vector = std::vector<float>;

// An operation's fields by name. One that is None in Python is absent; integers and booleans are doubles.
struct Definition {
  using Field = std::variant<double, std::string, Vector, Input, Weights, std::vector<Weights>>;

  template <class T>
  std::optional<T> find(const std::string& name) const {
    const auto found = fields.find(name);
    if (found == fields.end()) return {};
    const auto* value = std::get_if<std::conditional_t<std::is_arithmetic_v<T>, double, T>>(&found->second);
    if (!value) throw std::invalid_argument(kind + "." + name + " has the wrong type");
    if constexpr (std::is_same_v<T, int>) require(*value > -0x1p31 && *value < 0x1p31, "a size is too large");
    return T(*value);
  }

  template <class T>
  T get(const std::string& name) const {
    if (auto value = find<T>(name)) return *std::move(value);
    throw std::invalid_argument(kind + " needs " + name);
  }

  std::string kind;
  std::map<std::string, Field> fields;
};

// One step, as an operation sees it.
struct Pass {
  const float* row(Input input, int index = 0) const { return results[input.index] + index * input.width; }

  Machine& machine;
  Cache& cache;
  const Batch& batch;
  const std::vector<float*>& results;
  int index;  // of the operation
};

// A constructor checks its definition against the cache, and sets `width`. `store` and `run` cannot fail on a span
// that `Program` has checked. A row's result depends on its own sequence alone, however that is cut into spans.
struct Operation {
  enum class Needs {
    kOwnRow,     // so it is skipped for a row that is not wanted, once no later operation needs that row
    kAllStored,  // the same, but `store` has to see every row
    kAllRows,
  };

  virtual ~Operation() = default;
  virtual void check(const Span&) const {}
  virtual void store(const Pass&) const {}
  virtual void run(const Pass&, float* out) const = 0;

  size_t width = 0;
  Needs needs = Needs::kOwnRow;
};

// An operation that makes each row from the same row of its inputs, with `Self::compute(pass, row, out)`.
template <class Self>
struct RowOperation : Operation {
  void run(const Pass& pass, float* out) const override {
    pass.machine.pool.run(pass.batch.rows.size(), 4,
                          [&](int row) { static_cast<const Self*>(this)->compute(pass, row, out + row * width); });
  }
};

Activation activation_named(const std::string&);

using OperationMaker = std::unique_ptr<Operation> (*)(const Definition&, const Cache&);
std::map<std::string, OperationMaker>& operation_makers();

#define BATON_OPERATION(Name)                                                                                      \
  const bool registered_##Name =                                                                                   \
      (operation_makers()[#Name] = [](const Definition& given, const Cache& cache) -> std::unique_ptr<Operation> { \
        return std::make_unique<Name>(given, cache);                                                               \
      })

}  // namespace baton
