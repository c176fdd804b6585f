// A forward pass as a list of operations, run with one call a step.
#pragma once

#include <chrono>
#include <functional>

#include "memory.h"
#include "operation.h"

namespace baton {

class Program {
 public:
  // The last operation gives the result. `head`, if any, turns its rows into logits, which `soft_cap` bounds unless 0.
  Program(std::shared_ptr<Machine>, std::shared_ptr<Cache>, const std::vector<Definition>&, Weights head,
          float soft_cap = 0);
  Program(const Program&) = delete;

  // Runs the spans and returns their number of output rows.
  int run(const std::vector<Span>&);
  // Some output rows of the last run, `output_width()` floats each: logits if there is a head.
  void outputs(int first, int count, float* out);

  int output_width() const { return head_ ? head_->rows() : entries_.back().operation->width; }
  Machine& machine() const { return *machine_; }
  void check(const Adapter&) const;

  // Called between operations, about ten times a second, so that a long step can show that it advances.
  std::function<void()> on_progress;

 private:
  struct Entry {
    std::unique_ptr<Operation> operation;
    int last_reader;
    int buffer = -1;
    size_t inputs = 0;  // of a linear layer, which an adapter may add to
  };

  void share_buffers();
  Batch whole_batch(const std::vector<Span>&) const;
  Batch keep_wanted_rows(const Batch&, int results, int reader);
  void show_progress();

  std::shared_ptr<Machine> machine_;
  std::shared_ptr<Cache> cache_;
  std::vector<Entry> entries_;
  std::vector<Scratch<float>> buffers_;
  std::vector<size_t> buffer_widths_;
  std::vector<float*> results_;
  Weights head_;
  float soft_cap_;
  int last_whole_ = -1;  // the last operation that needs rows which are not wanted
  int output_rows_ = 0;
  std::chrono::steady_clock::time_point shown_;
};

}  // namespace baton
