// A forward pass, recorded once as a list of operations and replayed with one call a step.
#pragma once

#include <climits>
#include <functional>
#include <optional>

#include "attention_layer.h"
#include "matrix.h"
#include "memory.h"

namespace baton {

class Program {
 public:
  using Value = int;  // names the result of the operation with this index
  using Weights = std::shared_ptr<const Matrix>;

  Program(std::shared_ptr<Machine>, std::shared_ptr<KVCache>);

  Value embed(Weights tokens, Weights positions);
  Value normalize(Value x, std::vector<float> weight, std::vector<float> bias, float epsilon);
  Value linear(Value x, Weights, std::optional<Value> residual);
  Value activate(Value x, Activation, bool gated);
  Value turns(std::vector<float> frequencies, float gain);
  Value attend(Value qkv, std::optional<Value> turns, AttentionLayer);

  // Ends the recording. `head` turns rows of `result` into logits.
  void finish(Value result, Weights head);

  // Runs the spans and returns their number of output rows.
  int run(const std::vector<Span>&);
  // The logits of some output rows of the last run.
  void logits(int first, int count, float* out);

  int vocabulary() const;
  Machine& machine() const { return *machine_; }

 private:
  // `rows` is the whole batch up to the last attention, and from there on only its output rows.
  using Compute = std::function<void(const Batch&, int rows, float* out)>;

  struct Operation {
    int width;
    Compute compute;
    Value last_reader;
    int buffer = -1;
  };

  Value record(int width, std::initializer_list<std::optional<Value>> inputs, Compute);
  int width(Value) const;
  float* data(Value value) { return buffers_[operations_[value].buffer].data(); }
  Batch check(const std::vector<Span>&) const;
  void keep_output_rows(const Batch&, Value);

  std::shared_ptr<Machine> machine_;
  std::shared_ptr<KVCache> cache_;
  std::vector<Operation> operations_;
  std::vector<Scratch<float>> buffers_;
  std::vector<int> buffer_widths_;
  Weights head_;
  Value result_ = -1, last_attention_ = -1, last_whole_batch_ = -1;
  int token_limit_ = INT_MAX, position_limit_ = 1 << 24;
  int output_rows_ = 0;
};

}  // namespace baton
