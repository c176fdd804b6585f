#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace baton {
namespace {

constexpr int kRowsPerChunk = 4;

}  // namespace

Program::Program(std::shared_ptr<Machine> machine, std::shared_ptr<KVCache> cache)
    : machine_(std::move(machine)), cache_(std::move(cache)) {}

int Program::width(Value value) const {
  require(value >= 0 && size_t(value) < operations_.size(), "a tensor does not belong to this program");
  return operations_[value].width;
}

Program::Value Program::record(int width, std::initializer_list<std::optional<Value>> inputs, Compute compute) {
  require(!head_, "the program is finished");
  const Value value = operations_.size();
  for (const auto& input : inputs) {
    if (input) operations_[*input].last_reader = value;
  }
  operations_.push_back({width, std::move(compute), value});
  return value;
}

Program::Value Program::embed(Weights tokens, Weights positions) {
  const int size = tokens->columns();
  require(!positions || positions->columns() == size, "token and position tables must be equally wide");
  token_limit_ = std::min(token_limit_, tokens->rows());
  if (positions) position_limit_ = std::min(position_limit_, positions->rows());
  return last_whole_batch_ = record(size, {}, [=, this](const Batch& batch, int rows, float* out) {
           machine_->pool.run(rows, kRowsPerChunk, [&](int row) {
             float* sum = out + size_t(row) * size;
             std::fill_n(sum, size, 0.0f);
             tokens->add_row_to(batch.rows[row].token, sum);
             if (positions) positions->add_row_to(batch.rows[row].position, sum);
           });
         });
}

Program::Value Program::normalize(Value x, std::vector<float> weight, std::vector<float> bias, float epsilon) {
  const size_t size = width(x);
  require(weight.size() == size && (bias.empty() || bias.size() == size), "a norm must be as wide as its input");
  return record(size, {x}, [=, this](const Batch&, int rows, float* out) {
    machine_->pool.run(rows, 2 * kRowsPerChunk, [&](int row) {
      machine_->kernels.normalize(data(x) + row * size, weight.data(), bias.empty() ? nullptr : bias.data(), epsilon,
                                  size, out + row * size);
    });
  });
}

Program::Value Program::linear(Value x, Weights matrix, std::optional<Value> residual) {
  require(width(x) == matrix->columns(), "a matrix must have as many columns as its input");
  require(!residual || width(*residual) == matrix->rows(), "a residual must be as wide as the matrix has rows");
  return record(matrix->rows(), {x, residual}, [=, this](const Batch&, int rows, float* out) {
    matrix->multiply(*machine_, data(x), rows, residual ? data(*residual) : nullptr, out);
  });
}

Program::Value Program::activate(Value x, Activation function, bool gated) {
  const size_t stride = width(x), size = gated ? stride / 2 : stride;
  require(!gated || stride % 2 == 0, "a gated activation needs an even width");
  return record(size, {x}, [=, this](const Batch&, int rows, float* out) {
    machine_->pool.run(rows, kRowsPerChunk, [&](int row) {
      const float* in = data(x) + row * stride;
      machine_->kernels.activate(function, in, gated ? in + size : nullptr, size, out + row * size);
    });
  });
}

Program::Value Program::turns(std::vector<float> frequencies, float gain) {
  const size_t half = frequencies.size();
  return last_whole_batch_ = record(2 * half, {}, [=, this](const Batch& batch, int rows, float* out) {
           machine_->pool.run(rows, kRowsPerChunk, [&](int row) {
             for (size_t i = 0; i < half; i++) {
               const double angle = float(batch.rows[row].position) * frequencies[i];  // rounded as in training
               out[row * 2 * half + i] = float(std::cos(angle)) * gain;
               out[row * 2 * half + half + i] = float(std::sin(angle)) * gain;
             }
           });
         });
}

Program::Value Program::attend(Value qkv, std::optional<Value> turns, AttentionLayer layer) {
  const size_t size = cache_->size;
  require(layer.layer >= 0 && layer.layer < cache_->layers, "the layer is outside the KV cache");
  require(layer.heads > 0 && layer.heads % cache_->heads == 0, "query heads must be a multiple of KV heads");
  require(size_t(width(qkv)) == (size_t(layer.heads) + 2 * cache_->heads) * size, "qkv does not match the heads");
  require(!turns || size_t(width(*turns)) == size, "RoPE needs one frequency for each pair of a head");
  require(layer.window > 0, "the window must be positive");
  for (const auto* norm : {&layer.query_norm, &layer.key_norm}) {
    require(norm->empty() || norm->size() == size, "a head's norm must be as wide as the head");
  }
  const Value self = operations_.size();
  record(layer.heads * size, {qkv, turns}, [=, this](const Batch& batch, int, float* out) {
    layer.run(*machine_, *cache_, batch, data(qkv), turns ? data(*turns) : nullptr, self == last_whole_batch_, out);
  });
  return last_whole_batch_ = last_attention_ = self;
}

void Program::finish(Value result, Weights head) {
  require(!head_, "the program is finished");
  require(width(result) == head->columns(), "the head must have as many columns as the last layer");
  operations_[result].last_reader = operations_.size();
  // A buffer is reused once its value has been read for the last time, so a few serve all layers.
  std::vector<Value> busy_until;
  for (Value value = 0; size_t(value) < operations_.size(); value++) {
    Operation& operation = operations_[value];
    size_t buffer = 0;
    while (buffer < busy_until.size() && (busy_until[buffer] >= value || buffer_widths_[buffer] != operation.width)) {
      buffer++;
    }
    if (buffer == busy_until.size()) {
      busy_until.emplace_back();
      buffer_widths_.push_back(operation.width);
    }
    busy_until[buffer] = operation.last_reader;
    operation.buffer = buffer;
  }
  buffers_.resize(buffer_widths_.size());
  result_ = result;
  head_ = std::move(head);
}

int Program::vocabulary() const {
  require(head_ != nullptr, "the program is not finished");
  return head_->rows();
}

Batch Program::check(const std::vector<Span>& spans) const {
  Batch batch{spans, {}, {}};
  for (const Span& span : spans) {
    const int count = span.tokens.size();
    require(count > 0 && span.outputs >= 0 && span.outputs <= count, "a span needs tokens, and no more outputs");
    require(span.start >= 0 && span.start <= position_limit_ - count, "a position is outside the model's context");
    require(span.pages.size() * kPageTokens >= size_t(span.start + count), "a span has too few pages");
    for (int page : span.pages) require(page >= 0 && page < cache_->pages, "a page is outside the KV cache");
    for (int i = 0; i < count; i++) {
      const int token = span.tokens[i], position = span.start + i;
      require(token >= 0 && token < token_limit_, "a token id is outside the vocabulary");
      if (i >= count - span.outputs) batch.outputs.push_back(batch.rows.size());
      batch.rows.push_back(
          {token, position, span.pages[position / kPageTokens] * kPageTokens + position % kPageTokens});
    }
  }
  return batch;
}

void Program::keep_output_rows(const Batch& batch, Value value) {
  const size_t size = width(value);
  for (size_t row = 0; row < batch.outputs.size(); row++) {
    std::memmove(data(value) + row * size, data(value) + batch.outputs[row] * size, size * sizeof(float));
  }
}

int Program::run(const std::vector<Span>& spans) {
  require(head_ != nullptr, "the program is not finished");
  const Batch batch = check(spans);
  output_rows_ = 0;
  for (size_t i = 0; i < buffers_.size(); i++) buffers_[i].reserve(batch.rows.size() * buffer_widths_[i]);
  int rows = batch.rows.size();
  for (Value value = 0; size_t(value) < operations_.size(); value++) {
    operations_[value].compute(batch, rows, data(value));
    if (value != last_whole_batch_) continue;
    // Nothing later reaches the cache, so rows that need no logits end here.
    rows = batch.outputs.size();
    for (Value live = 0; live <= value; live++) {
      const bool already_cut = live == value && value == last_attention_;
      if (operations_[live].last_reader > value && !already_cut) keep_output_rows(batch, live);
    }
  }
  return output_rows_ = rows;
}

void Program::logits(int first, int count, float* out) {
  require(head_ && first >= 0 && count >= 0 && count <= output_rows_ - first, "there are no such output rows");
  head_->multiply(*machine_, data(result_) + size_t(first) * head_->columns(), count, nullptr, out);
}

}  // namespace baton
