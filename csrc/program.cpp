#include "program.h"

#include <algorithm>
#include <cstring>

namespace baton {

std::map<std::string, OperationMaker>& operation_makers() {
  static std::map<std::string, OperationMaker> makers;
  return makers;
}

Program::Program(std::shared_ptr<Machine> machine, std::shared_ptr<Cache> cache,
                 const std::vector<Definition>& definitions, Weights head, float soft_cap)
    : machine_(std::move(machine)), cache_(std::move(cache)), head_(std::move(head)), soft_cap_(soft_cap) {
  require(!definitions.empty(), "a program needs an operation");
  for (Definition definition : definitions) {
    const int index = entries_.size();
    for (auto& [name, field] : definition.fields) {
      if (Input* input = std::get_if<Input>(&field)) {
        require(input->index >= 0 && input->index < index, "an input does not belong to this program");
        input->width = entries_[input->index].operation->width;
        entries_[input->index].last_reader = index;
      }
    }
    const auto maker = operation_makers().find(definition.kind);
    if (maker == operation_makers().end()) throw std::invalid_argument("there is no operation " + definition.kind);
    entries_.push_back({maker->second(definition, *cache_), index});
    if (definition.kind == "Linear") entries_.back().inputs = definition.get<Input>("x").width;
    if (entries_.back().operation->needs != Operation::Needs::kOwnRow) last_whole_ = index;
  }
  require(!head_ || entries_.back().operation->width == size_t(head_->columns()),
          "the head must have as many columns as the last layer");
  entries_.back().last_reader = entries_.size();
  share_buffers();
}

// A buffer is reused once its value has been read for the last time, so a few serve all layers.
void Program::share_buffers() {
  std::vector<int> busy_until;
  for (int index = 0; size_t(index) < entries_.size(); index++) {
    Entry& entry = entries_[index];
    const size_t width = entry.operation->width;
    size_t buffer = 0;
    while (buffer < busy_until.size() && (busy_until[buffer] >= index || buffer_widths_[buffer] != width)) buffer++;
    if (buffer == busy_until.size()) {
      busy_until.emplace_back();
      buffer_widths_.push_back(width);
    }
    busy_until[buffer] = entry.last_reader;
    entry.buffer = buffer;
  }
  buffers_.resize(buffer_widths_.size());
  results_.resize(entries_.size());
}

void Program::check(const Adapter& adapter) const {
  require(adapter.size() == entries_.size(), "an adapter needs a list for each operation");
  for (size_t index = 0; index < adapter.size(); index++) {
    int end = 0;
    for (const auto& [first_row, down, up] : adapter[index]) {
      require(down && up && size_t(down->columns()) == entries_[index].inputs && up->columns() == down->rows() &&
                  first_row >= end && size_t(first_row) + up->rows() <= entries_[index].operation->width,
              "an adapter does not fit its linear layer");
      const auto plain = [](const Matrix& matrix) {
        return matrix.parts().size() == 1 && matrix.parts()[0].format == Format::kFloat32;
      };
      require(plain(*down) && plain(*up) && down->rows() <= kMostRank,
              "an adapter must be float32, of rank up to 1024");
      end = first_row + up->rows();
    }
  }
}

Batch Program::whole_batch(const std::vector<Span>& spans) const {
  Batch batch;
  for (const Span& span : spans) {
    const int count = span.tokens.size();
    require(count > 0 && span.outputs >= 0 && span.outputs <= count, "a span needs tokens, and no more outputs");
    require(span.start >= 0 && span.start <= (1 << 24) - count, "a position is outside the model's context");
    if (cache_->row_halves()) {
      require(span.pages.size() * kPageTokens >= size_t(span.start + count), "a span has too few pages");
      for (int page : span.pages) require(page >= 0 && page < cache_->pages, "a page is outside the cache");
    }
    if (cache_->state_bytes()) cache_->state(span.state);
    for (const Entry& entry : entries_) entry.operation->check(span);
    batch.runs.push_back({&span, int(batch.rows.size()), count});
    for (int i = 0; i < count; i++) batch.rows.push_back({span.tokens[i], span.start + i, &span});
  }
  return batch;
}

// Also moves up the wanted rows of the first `results` results, where operations from `reader` on still read them.
Batch Program::keep_wanted_rows(const Batch& whole, int results, int reader) {
  Batch wanted;
  for (const Run& run : whole.runs) {
    const int count = run.span->outputs, from = run.first + run.count - count, to = wanted.rows.size();
    if (count == 0) continue;
    wanted.runs.push_back({run.span, to, count});
    wanted.rows.insert(wanted.rows.end(), &whole.rows[from], &whole.rows[from] + count);
    for (int index = 0; from != to && index < results; index++) {
      if (entries_[index].last_reader < reader) continue;
      const size_t width = entries_[index].operation->width;
      std::memmove(results_[index] + to * width, results_[index] + from * width, count * width * sizeof(float));
    }
  }
  return wanted;
}

int Program::run(const std::vector<Span>& spans) {
  Batch batch = whole_batch(spans);
  output_rows_ = 0;
  shown_ = std::chrono::steady_clock::now();
  for (size_t i = 0; i < buffers_.size(); i++) buffers_[i].reserve(batch.rows.size() * buffer_widths_[i]);
  if (last_whole_ < 0) batch = keep_wanted_rows(batch, 0, 0);
  for (int index = 0; size_t(index) < entries_.size(); index++) {
    const Operation& operation = *entries_[index].operation;
    const Pass pass{*machine_, *cache_, batch, results_, index};
    const bool last = index == last_whole_, only_stores = operation.needs == Operation::Needs::kAllStored;
    results_[index] = buffers_[entries_[index].buffer].data();
    operation.store(pass);
    if (last && only_stores) batch = keep_wanted_rows(batch, index, index);
    if (!batch.rows.empty()) operation.run(pass, results_[index]);
    if (last && !only_stores) batch = keep_wanted_rows(batch, index + 1, index + 1);
    show_progress();
  }
  return output_rows_ = batch.rows.size();
}

void Program::outputs(int first, int count, float* out) {
  require(first >= 0 && count >= 0 && count <= output_rows_ - first, "there are no such output rows");
  const size_t width = entries_.back().operation->width;
  const float* rows = results_.back() + first * width;
  if (!head_) return void(std::copy_n(rows, count * width, out));
  head_->multiply(*machine_, rows, count, nullptr, out);
  machine_->pool.run(soft_cap_ ? count : 0, [&](int row) {
    machine_->kernels.soft_cap(soft_cap_, head_->rows(), out + size_t(row) * head_->rows());
  });
  show_progress();
}

void Program::show_progress() {
  if (!on_progress) return;
  const auto now = std::chrono::steady_clock::now();
  if (now - shown_ < std::chrono::milliseconds(100)) return;
  shown_ = now;
  on_progress();
}

}  // namespace baton
